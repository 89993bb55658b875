"""Which part of a tensor each rank holds."""

from collections.abc import Sequence

from . import _native


class Layout:
    """A mesh, a placement for each of its axes, and the ranks of a group that make it up.

    `Layout([2, 4], "Replicate(), Shard(0)")` takes the placements as C++ or PyTorch spells them. `ranks` are the
    group's, in row-major order, and by default 0, 1, 2 and so on.
    """

    def __init__(self, mesh: Sequence[int], placements: str | Sequence[object], ranks: Sequence[int] = ()) -> None:
        text = placements if isinstance(placements, str) else ", ".join(map(str, placements))
        self._native = _native.Layout(list(mesh), text, list(ranks))
        self._text = str(self._native)
        self._ranks = tuple(self._native.ranks)

    @property
    def ranks(self) -> tuple[int, ...]:
        return self._ranks

    def local_shape(self, shape: Sequence[int], rank: int) -> tuple[int, ...]:
        """Of that rank's part of a tensor. Outside the mesh every extent is 0."""
        return tuple(self._native.local_shape(list(shape), rank))

    def local_indices(self, shape: Sequence[int], rank: int) -> tuple[list[int], ...]:
        """For each dimension, the indices that the rank holds. `whole[numpy.ix_(*indices)]` is its part."""
        return tuple(self._native.local_indices(list(shape), rank, dim) for dim in range(len(shape)))

    def __repr__(self) -> str:
        return self._text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __reduce__(self) -> tuple[type["Layout"], tuple[tuple[()], str]]:
        return Layout, ((), self._text)
