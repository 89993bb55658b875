"""Expert routing, with its backward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch.autograd.function import once_differentiable

from .. import _native
from .._errors import ShapeError, UsageError
from .._reshard import counted_if_refused
from ._connect import group_of, members_of
from ._tensors import as_indices, plain, read, written


@dataclass(frozen=True, eq=False)
class Routing:
    """Where one dispatch has sent its tokens."""

    counts: list[int]
    """The rows of each of this rank's experts, which follow one another."""
    _router: "Router" = field(repr=False)
    _ids: torch.Tensor = field(repr=False)
    _weights: torch.Tensor | None = field(repr=False)

    def _native(self) -> _native.Router:
        """A router remembers one routing, so an earlier one is made again. All ranks do that alike."""
        if self._router._latest is not self._ids:
            self._router._route(self._ids, self._weights)
        return self._router._native

    def _rows_like(self, other: torch.Tensor) -> torch.Tensor:
        return other.new_empty(sum(self.counts), *other.shape[1:])

    def _tokens_like(self, other: torch.Tensor) -> torch.Tensor:
        return other.new_empty(len(self._ids), *other.shape[1:])


class Dispatch(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, tokens: torch.Tensor, routing: Routing) -> torch.Tensor:
        context.routing = routing
        rows = routing._rows_like(tokens)
        routing._native().dispatch(read(tokens), written(rows))
        return rows

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: Any, row_gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        gradient = context.routing._tokens_like(row_gradient)
        context.routing._native().dispatch_backward(read(row_gradient), written(gradient))
        return gradient, None


class Combine(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, rows: torch.Tensor, weights: torch.Tensor, routing: Routing) -> torch.Tensor:
        context.routing = routing
        context.save_for_backward(rows, weights)
        tokens = routing._tokens_like(rows)
        routing._native().combine(read(rows), read(weights), written(tokens))
        return tokens

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        rows, weights = context.saved_tensors
        of_rows, of_weights = rows.new_empty(rows.shape), weights.new_empty(weights.shape)
        context.routing._native().combine_backward(
            read(gradient), read(rows), read(weights), written(of_rows), written(of_weights)
        )
        return of_rows, of_weights, None


class Router:
    """Takes tokens to the ranks that have their experts, and the results back.

    Making it, its calls and their backward passes are collective over `group`, which is the world by default. A rank
    brings at most `max_tokens` tokens, none larger than `hidden_size` elements of `dtype`. With `keep` "first" or
    "heaviest", an expert takes at most `capacity` rows. `holders` lists the group's ranks that have each expert; by
    default ranks have even runs of them.
    """

    def __init__(
        self,
        experts: int,
        top_k: int,
        max_tokens: int,
        hidden_size: int,
        *,
        dtype: torch.dtype = torch.float32,
        keep: Literal["all", "first", "heaviest"] = "all",
        capacity: int = 0,
        holders: Sequence[Sequence[int]] = (),
        group: Any = None,
    ) -> None:
        if keep not in _native.Keep.__members__:
            raise UsageError(f'Router: keep is {keep!r}, but must be "all", "first" or "heaviest".')
        self._group = group_of(members_of(group), group)
        row_bytes = hidden_size * dtype.itemsize
        self._native = _native.Router(
            self._group._native,
            experts,
            top_k,
            max_tokens,
            row_bytes,
            _native.Keep[keep],
            capacity,
            [list(each) for each in holders],
        )
        self._latest: torch.Tensor | None = None  # the ids of the routing that it remembers

    @property
    def local_experts(self) -> list[int]:
        """The ids of this rank's experts, in the order of their rows."""
        return self._native.local_experts

    def _route(self, ids: torch.Tensor, weights: torch.Tensor | None) -> list[int]:
        self._latest = None
        counts = self._native.route(read(ids), None if weights is None else read(weights))
        self._latest = ids
        return counts

    def dispatch(
        self, tokens: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, Routing]:
        """Returns this rank's rows, by expert, then sender, then token, and the routing for `combine`.

        `ids` has the shape (tokens, top_k), and -1 drops a choice. Only `keep="heaviest"` needs the `weights`.
        """
        with counted_if_refused(self._group):
            if plain(tokens).dim() != 2 or tokens.shape[:1] != ids.shape[:1]:
                raise ShapeError(
                    f"dispatch: the tokens have shape {tuple(tokens.shape)} and the ids {tuple(ids.shape)}, "
                    "but they must be (tokens, hidden) and (tokens, top_k)."
                )
            ids = as_indices(ids).clone()
            weights = None if weights is None else plain(weights).detach().to(torch.float32, copy=True)
        routing = Routing(self._route(ids, weights), self, ids, weights)
        return Dispatch.apply(tokens, routing), routing

    def combine(self, rows: torch.Tensor, weights: torch.Tensor, routing: Routing) -> torch.Tensor:
        """Each token is the sum of its rows times their `weights`, which have the shape of the ids."""
        with counted_if_refused(self._group):
            if routing._router is not self:
                raise UsageError("combine: the routing is another router's.")
            if plain(rows).shape[:1] != (sum(routing.counts),):
                raise ShapeError(
                    f"combine: the rows have shape {tuple(rows.shape)}, but {sum(routing.counts)} were dispatched."
                )
            weights = plain(weights).to(torch.float64 if rows.dtype == torch.float64 else torch.float32)
        result: torch.Tensor = Combine.apply(rows, weights, routing)
        return result
