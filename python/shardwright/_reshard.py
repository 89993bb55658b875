"""Moves of arrays from one layout to another."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy

from . import _native
from ._errors import UsageError
from ._group import Group
from ._layout import Layout

MOST_KEPT_PLANS = 32
MOST_EXPLAINED_RANKS = 8


def name_of(dtype: Any) -> str:
    """Of a type of NumPy's or PyTorch's, or of its name."""
    name = str(dtype).removeprefix("torch.")
    if name not in _native.ELEMENTS and dtype is not None:
        with contextlib.suppress(TypeError):
            name = numpy.dtype(dtype).name
    if name not in _native.ELEMENTS:
        raise UsageError(f"{name} is not an element type. They are {', '.join(_native.ELEMENTS)}.")
    return name


def element_of(dtype: object) -> int:
    return _native.ELEMENTS[name_of(dtype)]


@dataclass(frozen=True)
class Move:
    """One tensor of a reshard, with its global shape. A float may arrive as any other float."""

    shape: Sequence[int]
    dtype: object
    source: Layout
    target: Layout
    arrives_as: object = None
    name: str = ""
    """For errors."""

    def __post_init__(self) -> None:
        for layout in (self.source, self.target):
            if not isinstance(layout, Layout):
                raise UsageError(f"a source or a target is a Layout, and not a {type(layout).__name__}.")


def list_of(moves: Sequence[Move]) -> _native.ReshardList:
    tensors = _native.ReshardList()
    for number, move in enumerate(moves):
        element = element_of(move.dtype)
        arrives_as = element if move.arrives_as is None else element_of(move.arrives_as)
        sources = [(list(move.shape), move.source._native)]
        tensors.add(move.name or str(number), 0, element, sources, move.target._native, arrives_as)
    return tensors


@contextlib.contextmanager
def counted_if_refused(group: Group) -> Iterator[None]:
    """A rank that refuses a call must still count it, or its next would meet its peers' present one."""
    try:
        yield
    except Exception:
        group._native.skip_call()
        raise


def run(group: Group, reshard: _native.Reshard, inputs: Sequence[object], outputs: Sequence[object]) -> None:
    def borrowed(arrays: Sequence[object], side: str) -> list[_native.Array | None]:
        return [
            None if array is None else _native.Array(array, f"{side} {number}", side == "output")
            for number, array in enumerate(arrays)
        ]

    with counted_if_refused(group):
        arrays = borrowed(inputs, "input"), borrowed(outputs, "output")
    reshard.run(*arrays)


def run_once(group: Group, move: Move, array: object, out: object) -> None:
    """Preparing is collective, so it matters that all ranks drop their plans in the same order."""
    kept = group._reshards
    if move not in kept:
        kept[move] = _native.Reshard(group._native, list_of([move]))
        if len(kept) > MOST_KEPT_PLANS:
            kept.popitem(last=False)
    kept.move_to_end(move)
    run(group, kept[move], [array], [out])


class Reshard:
    """A list of moves, planned once. Making it and calling it are collective over the whole group."""

    def __init__(self, group: Group, moves: Sequence[Move]) -> None:
        self._group = group
        self._native = _native.Reshard(group._native, list_of(moves))

    def __call__(self, inputs: Sequence[object], outputs: Sequence[object]) -> None:
        """Each has this rank's part for each move, as any DLPack array on the CPU, or None if it holds nothing."""
        run(self._group, self._native, inputs, outputs)


def redistribute(
    group: Group,
    array: object,
    shape: Sequence[int],
    source: Layout,
    target: Layout,
    *,
    out: object = None,
    dtype: object = None,
) -> Any:
    """Given this rank's part of a tensor of global `shape`, returns its part in the `target` layout. Collective.

    The result is `out`, or else a new NumPy array, or None on a rank outside the target's mesh. A rank outside the
    source's mesh passes None, and the `dtype` unless it passes `out`.
    """
    with counted_if_refused(group):
        if dtype is None and array is None and out is None:
            raise UsageError(f"redistribute: rank {group.rank} has no array, so it must give the dtype.")
        if dtype is None:
            dtype = _native.Array(out if array is None else array, "the array", False).dtype
        name = name_of(dtype)
        move = Move(tuple(shape), name, source, target)
        if out is None and group.rank in target.ranks:
            if name == "bfloat16" or name.startswith("float8"):
                raise UsageError(f"redistribute: NumPy has no {name}, so pass `out`.")
            out = numpy.empty(target.local_shape(shape, group.rank), name)
    run_once(group, move, array, out)
    return out


def explain(shape: Sequence[int], source: Layout, target: Layout) -> str:
    """What each of the first 8 ranks would send and receive, as text for people. It needs no group."""
    move = Move(shape, "float32", source, target)
    ranks = 1 + max(source.ranks + target.ranks)
    plan = list_of([move]).explain(ranks, MOST_EXPLAINED_RANKS)
    more = f"and {ranks - MOST_EXPLAINED_RANKS} more ranks\n" if ranks > MOST_EXPLAINED_RANKS else ""
    return f"shape {tuple(shape)}\nfrom {source}\nto {target}\n{plan}{more}"
