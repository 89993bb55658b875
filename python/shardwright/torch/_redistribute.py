"""DTensor's redistribute, by the library's planner and between meshes."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from .._errors import UsageError
from .._layout import Layout
from .._reshard import Move, counted_if_refused, run_once
from ._connect import group_of
from ._layouts import ranks_of, text_of, texts_of, with_plain_partials
from ._tensors import values_of


@functools.lru_cache(maxsize=1024)
def layout_in(members: tuple[int, ...], mesh: tuple[int, ...], ranks: tuple[int, ...], placements: str) -> Layout:
    position = {member: number for number, member in enumerate(members)}
    return Layout(mesh, placements, [position[rank] for rank in ranks])


def moved(tensor: DTensor, mesh: DeviceMesh, placements: tuple[Placement, ...]) -> DTensor:
    source_ranks, target_ranks = ranks_of(tensor.device_mesh), ranks_of(mesh)
    members = tuple(sorted({*source_ranks, *target_ranks}))
    source = layout_in(members, tuple(tensor.device_mesh.shape), source_ranks, ", ".join(texts_of(tensor)))
    target = layout_in(members, tuple(mesh.shape), target_ranks, ", ".join(map(text_of, placements)))
    rank, shape = dist.get_rank(), tuple(tensor.shape)
    local_shape = target.local_shape(shape, members.index(rank)) if rank in target_ranks else (0,) * max(len(shape), 1)
    local = torch.empty(local_shape, dtype=tensor.dtype, device="cpu")
    if rank in members:
        group = group_of(members)
        with counted_if_refused(group):
            own = values_of(tensor._local_tensor) if rank in source_ranks else None
        run_once(group, Move(shape, tensor.dtype, source, target), own, local if rank in target_ranks else None)
    # DTensor.from_local would lose the shape of a scalar on ranks outside the mesh.
    meta = TensorMeta(tensor.shape, torch.empty(shape, device="meta").stride(), tensor.dtype)
    placements = tuple(Shard(each.dim % len(shape)) if type(each) is Shard else each for each in placements)
    return DTensor(local, DTensorSpec(mesh, placements, tensor_meta=meta), requires_grad=False)


class Redistribute(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, tensor: DTensor, mesh: DeviceMesh, placements: tuple[Placement, ...]) -> DTensor:
        context.mesh, context.placements = tensor.device_mesh, tensor.placements
        return moved(tensor, mesh, placements)

    @staticmethod
    def backward(context: Any, gradient: DTensor) -> tuple[DTensor, None, None]:
        # It is the gradient of the whole tensor, so each holder of a term gets all of it, unless it is in terms too.
        same_mesh = gradient.device_mesh == context.mesh
        placements = [
            Replicate() if each.is_partial() and not (same_mesh and gradient.placements[axis] == each) else each
            for axis, each in enumerate(context.placements)
        ]
        return redistribute(gradient, context.mesh, placements), None, None


def redistribute(
    tensor: DTensor, mesh: DeviceMesh | None = None, placements: Sequence[Placement] | None = None
) -> DTensor:
    """`tensor` with other placements, on its own mesh or on any other. It has a backward pass.

    Every rank of the two meshes calls it, and later `backward`. A rank outside `mesh` gets an empty DTensor.
    """
    if not isinstance(tensor, DTensor):
        raise UsageError(f"redistribute takes a DTensor, and was given a {type(tensor).__name__}.")
    if placements is None:
        raise UsageError("redistribute needs the placements, as its third argument or by name.")
    mesh = tensor.device_mesh if mesh is None else mesh
    for each in (tensor.device_mesh, mesh):
        if each.device_type != "cpu":
            raise UsageError(f"shardwright.torch serves CPU tensors, and was given a mesh of {each.device_type}.")
    # As a decorator, `disable` would make every program import the compiler.
    apply = torch.compiler.disable(Redistribute.apply) if torch.compiler.is_compiling() else Redistribute.apply
    result: DTensor = apply(with_plain_partials(tensor), mesh, tuple(placements))
    return result
