"""A DTensor's mesh and placements as a Layout."""

from collections.abc import Sequence
from typing import Any

from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from .._errors import UsageError


def text_of(placement: Any) -> str:
    if isinstance(placement, _StridedShard):
        return f"_StridedShard(dim={placement.dim}, sf={placement.split_factor})"
    if type(placement) is Shard:
        return f"Shard({placement.dim})"
    if type(placement) is Partial:
        return f"Partial({placement.reduce_op})"
    if type(placement) is Replicate:
        return "Replicate()"
    raise UsageError(f"{placement!r} is not a placement that can be moved. They are Shard, Replicate and Partial.")


def texts_of(tensor: DTensor) -> list[str]:
    """Its placements, and then the order in which its axes cut if that is not ascending."""
    texts = [text_of(placement) for placement in tensor.placements]
    chains = [tuple(entry.mesh_dims) for entry in getattr(tensor._spec, "shard_order", None) or ()]
    if any(chain != tuple(sorted(chain)) for chain in chains):
        cutting = [axis for chain in chains for axis in chain]
        order = cutting + [axis for axis in range(len(texts)) if axis not in cutting]
        texts.append(f"CutOrder{order}")
    return texts


def ranks_of(mesh: Any) -> tuple[int, ...]:
    return tuple(mesh.mesh.flatten().tolist())


def with_plain_partials(tensor: DTensor) -> DTensor:
    """Some operators leave a kind of Partial that only PyTorch can reduce, such as a norm's or an embedding's."""
    placements: Sequence[Any] = tensor.placements
    plain = [Replicate() if each.is_partial() and type(each) is not Partial else each for each in placements]
    return tensor if plain == list(placements) else tensor.redistribute(placements=plain)
