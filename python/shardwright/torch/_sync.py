"""A whole state dict, from a trainer's ranks to an engine's."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from .. import _native
from .._errors import Error, MismatchError, ShapeError, UsageError
from .._group import Group
from .._layout import Layout
from .._reshard import counted_if_refused, element_of, name_of, run
from ._call import Call
from ._connect import group_of, members_of
from ._layouts import ranks_of, texts_of
from ._tensors import check_unexpanded, plain, values_of

State = Mapping[str, Any]


@dataclass(frozen=True)
class Fused:
    """A target that is the sources `names`, joined along `dim`."""

    names: Sequence[str]
    dim: int = 0
    cut_each: bool = False
    """Whether a rank holds its shard of each source, end to end, and not a shard of the joined tensor."""


class Description(NamedTuple):
    """Of a tensor. A plain one has no mesh: it is replicated on the ranks that have it."""

    shape: tuple[int, ...]
    dtype: str
    mesh: tuple[int, ...] = ()
    ranks: tuple[int, ...] = ()
    placements: tuple[str, ...] = ()

    def layout(self, members: Sequence[int], holders: Sequence[int]) -> Layout:
        if not self.mesh:
            return Layout([len(holders)], "Replicate()", holders)
        return Layout(self.mesh, ", ".join(self.placements), [members.index(rank) for rank in self.ranks])


Copies = dict[str, dict[Description, list[int]]]  # by name: each form of the tensor, and the ranks that gave it


def describe(tensor: torch.Tensor) -> Description:
    whole = Description(tuple(tensor.shape), name_of(tensor.dtype))
    if not isinstance(tensor, DTensor):
        return whole
    mesh = tensor.device_mesh
    return whole._replace(mesh=tuple(mesh.shape), ranks=ranks_of(mesh), placements=tuple(texts_of(tensor)))


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    return plain(tensor._local_tensor if isinstance(tensor, DTensor) else tensor)


def tensors_in(state: State, prefix: str = "") -> dict[str, torch.Tensor]:
    """Those of inner dicts get names with dots."""
    tensors: dict[str, torch.Tensor] = {}
    for name, value in state.items():
        if isinstance(value, Mapping):
            tensors |= tensors_in(value, f"{prefix}{name}.")
        elif isinstance(value, torch.Tensor):
            tensors[f"{prefix}{name}"] = value
    return tensors


def writable(local: torch.Tensor) -> torch.Tensor:
    if local.is_conj() or local.is_neg():
        raise UsageError("a conjugated or negated view cannot be written to.")
    return check_unexpanded(local).detach()


def memory_of(local: torch.Tensor) -> object:
    """Equal for tied weights, and for no empty ones."""
    return (local.data_ptr(), local.shape, local.stride(), local.dtype) if local.numel() > 0 else object()


def ties_in(tensors: Mapping[str, torch.Tensor]) -> list[list[str]]:
    names: dict[object, list[str]] = {}
    for name, tensor in tensors.items():
        names.setdefault(memory_of(local_of(tensor)), []).append(name)
    return [tied for tied in names.values() if len(tied) > 1]


def gather_json(group: Group, own: object) -> list[Any]:
    call = Call(group._native, 0)
    parts = call.gather_uneven(torch.frombuffer(bytearray(json.dumps(own).encode()), dtype=torch.uint8))
    for request in call.requests:
        request.wait(0)
    return [json.loads(part.numpy().tobytes()) for part in parts]


def copies_in(reports: list[Any], side: str, members: Sequence[int]) -> Copies:
    copies: Copies = {}
    for rank, report in enumerate(reports):
        for name, fields in report[side].items():
            form = Description._make(tuple(field) if isinstance(field, list) else field for field in fields)
            copies.setdefault(name, {}).setdefault(form, []).append(rank)
    for name, forms in copies.items():
        if side == "source" and len({(form.shape, form.dtype) for form in forms}) > 1:
            raise MismatchError(f'Sync: ranks disagree on the shape or the type of the source "{name}".')
        for form, holders in forms.items():
            if missing := set(form.ranks) - {members[holder] for holder in holders}:
                raise MismatchError(
                    f'Sync: the mesh of the {side} "{name}" has rank {min(missing)}, '
                    "which is not in the group, lacks that tensor, or has it in another form."
                )
    return copies


def with_each_cut(name: str, target: Description, fused: Fused, parts: list[Description]) -> Description:
    dim = fused.dim % len(target.shape)
    if sum(f"({dim})" in text or f"dim={dim}" in text for text in target.placements) > 1:
        raise UsageError(f'Sync: "{name}" has cut_each, so only one axis of its mesh may cut dimension {dim}.')
    segments = ", ".join(f"Segment<{part.shape[dim]}, Chunks>" for part in parts)
    texts = (f"Shard<{dim}, Segments<{segments}>>" if text == f"Shard({dim})" else text for text in target.placements)
    for size, text in zip(target.mesh, target.placements, strict=False):
        if text == f"Shard({dim})" and any(part.shape[dim] % size for part in parts):
            raise ShapeError(f'Sync: "{name}" has cut_each, so each of its sources must divide among {size} ranks.')
    return target._replace(placements=tuple(texts))


def check_parts(name: str, target: Description, fused: Fused, parts: list[Description]) -> None:
    if len({part.dtype for part in parts}) > 1:
        raise UsageError(f'Sync: the sources of "{name}" differ in their element types.')
    try:
        metas = [torch.empty(part.shape, device="meta") for part in parts]
        fits = (metas[0] if len(metas) == 1 else torch.cat(metas, fused.dim)).shape == target.shape
    except (RuntimeError, IndexError, ValueError):
        fits = False
    if not fits:
        shapes = " and ".join(str(part.shape) for part in parts)
        raise ShapeError(f'Sync: "{name}" has shape {target.shape}, which cannot be made of {shapes or "nothing"}.')


class Sync:
    """Copies the tensors of `source` into those of `target`, by name, each time it is called.

    Each rank of `group`, which is the world by default, passes the state dicts that it has, and None for the others.
    They hold DTensors on any meshes, or plain tensors, which count as replicas. Floats are converted to the target's
    type. Making it and calling it are collective.
    """

    def __init__(
        self, source: State | None, target: State | None, *, fuse: Mapping[str, Fused] | None = None, group: Any = None
    ) -> None:
        self._members = members_of(group)
        self._group = group_of(self._members, group)
        self._states = {"source": source or {}, "target": target or {}}
        self._look_up()
        self._views: dict[str, list[tuple[str, object] | None]] = {"source": [], "target": []}
        self._spares: dict[int, torch.Tensor] = {}  # outputs in place of those whose memory an earlier one has
        reports = gather_json(self._group, self._report(fuse or {}))
        for member, report in zip(self._members, reports, strict=True):
            if "error" in report:
                raise UsageError(f"Sync, rank {member}: {report['error']}")
        self._native = _native.Reshard(self._group._native, self._list(reports))

    def _look_up(self) -> None:
        self._tensors = {side: tensors_in(state) for side, state in self._states.items()}

    def _report(self, fuse: Mapping[str, Fused]) -> dict[str, object]:
        """What one rank cannot do is raised on all."""
        report: dict[str, Any] = {"source": {}, "target": {}}
        for side, tensors in self._tensors.items():
            for name, tensor in tensors.items():
                try:
                    (writable if side == "target" else values_of)(local_of(tensor))
                    report[side][name] = describe(tensor)
                except Error as error:
                    return {"error": f'the {side} "{name}": {error}'}
        report["fuse"] = {name: (list(each.names), each.dim, each.cut_each) for name, each in fuse.items()}
        return report | {"ties": ties_in(self._tensors["target"])}

    def _list(self, reports: list[Any]) -> _native.ReshardList:
        sources, targets = (copies_in(reports, side, self._members) for side in ("source", "target"))
        if not targets:
            raise UsageError("Sync: no rank has given a target with tensors in it.")
        tensors = _native.ReshardList()
        fuse = {name: Fused(*fields) for report in reports for name, fields in report["fuse"].items()}
        if unknown := fuse.keys() - targets.keys():
            raise UsageError(f'Sync: fuse has "{min(unknown)}", but no rank has such a target.')
        made_of = {name: Fused([name]) for name in sources} | fuse
        for tied in (tied for report in reports for tied in report["ties"]):
            if known := [made_of[name] for name in tied if name in made_of]:
                made_of = dict.fromkeys(tied, known[0]) | made_of
        for name, forms in targets.items():
            for target, holders in forms.items():
                self._add(tensors, name, target, holders, made_of.get(name, Fused([name])), sources)
        return tensors

    def _add(
        self,
        tensors: _native.ReshardList,
        name: str,
        target: Description,
        holders: list[int],
        fused: Fused,
        sources: Copies,
    ) -> None:
        if missing := [each for each in fused.names if each not in sources]:
            raise UsageError(f'Sync: no rank has the source "{missing[0]}", which the target "{name}" needs.')
        chosen = [next(iter(sources[each].items())) for each in fused.names]
        parts = [part for part, _ in chosen]
        check_parts(name, target, fused, parts)
        if fused.cut_each:
            target = with_each_cut(name, target, fused, parts)
        inputs = [self._view("source", each, *copy) for each, copy in zip(fused.names, chosen, strict=True)]
        output = self._view("target", name, target, holders)
        shaped = [(list(part.shape), layout) for part, layout in zip(parts, inputs, strict=True)]
        tensors.add(name, fused.dim, element_of(parts[0].dtype), shaped, output, element_of(target.dtype))

    def _view(self, side: str, name: str, form: Description, holders: list[int]) -> _native.Layout:
        """Notes which tensor the call's next view is of, and returns its layout."""
        layout = form.layout(self._members, holders)
        holds = self._group.rank in layout.ranks
        self._views[side].append((name, getattr(self._tensors[side][name], "_spec", None)) if holds else None)
        return layout._native

    def _local(self, side: str, name: str, spec: object) -> torch.Tensor:
        tensor = self._tensors[side].get(name)
        now = getattr(tensor, "_spec", None)
        if tensor is None or (now is not spec and now != spec):
            raise UsageError(f'Sync: the {side} "{name}" is gone, or has other placements than it had.')
        return values_of(local_of(tensor)) if side == "source" else writable(local_of(tensor))

    def __call__(self) -> None:
        """It looks the tensors up in the dicts again, so their entries may be replaced by others of the same form."""
        with counted_if_refused(self._group):
            self._look_up()
            inputs, outputs = (
                [view and self._local(side, *view) for view in views] for side, views in self._views.items()
            )
        run(self._group, self._native, inputs, self._apart(outputs))
        torch.autograd.graph.increment_version([output for output in outputs if output is not None])

    def _apart(self, outputs: list[torch.Tensor | None]) -> list[torch.Tensor | None]:
        """Ranks may tie different weights, so every name moves, and a rank keeps the first of those that it ties."""
        firsts: dict[object, int] = {}
        apart = list(outputs)
        for number, output in enumerate(outputs):
            if output is not None and firsts.setdefault(memory_of(output), number) != number:
                if number not in self._spares:
                    self._spares[number] = torch.empty_like(output)
                apart[number] = self._spares[number]
        return apart
