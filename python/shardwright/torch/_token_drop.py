"""Random token dropping, with its backward pass. Tokens have the shape (batch, length, channels)."""

from typing import Any

import torch
from torch.autograd.function import once_differentiable

from .. import _native
from .._errors import ShapeError, UsageError
from ._tensors import as_indices, plain, read, written


def sample_kept_tokens(
    batch: int, length: int, kept: int, *, seed: int, step: int = 0, layer: int = 0, first_row: int = 0
) -> torch.Tensor:
    """For each of `batch` sequences, the ascending indices of `kept` of its tokens.

    They depend only on the arguments. `first_row` is where this rank's sequences begin in the global batch.
    """
    if not 0 <= seed < 2**64:
        raise UsageError(f"sample_kept_tokens: the seed is {seed}, but must be from 0 to 2^64 - 1.")
    if min(batch, kept) < 0:
        raise ShapeError(f"sample_kept_tokens: cannot keep {kept} tokens of each of {batch} sequences.")
    indices = torch.empty(batch, kept, dtype=torch.int64, device="cpu")
    _native.sample_kept(seed, step, first_row, layer, length, written(indices[None]))
    return indices


def check_tokens(tokens: torch.Tensor, indices: torch.Tensor) -> None:
    if plain(tokens).dim() != 3 or indices.dim() != 2:
        raise ShapeError(
            f"the tokens have shape {tuple(tokens.shape)} and the indices {tuple(indices.shape)}, "
            "but they must be (batch, length, channels) and (batch, kept)."
        )


def kept_like(tokens: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    return tokens.new_empty(tokens.shape[0], indices.shape[1], tokens.shape[2])


class Gather(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, tokens: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(indices)
        context.shape = tokens.shape
        kept = kept_like(tokens, indices)
        _native.gather_kept(read(tokens), read(indices), written(kept))
        return kept

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: Any, kept_gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        gradient = kept_gradient.new_zeros(context.shape)
        _native.gather_kept_backward(read(kept_gradient), read(*context.saved_tensors), written(gradient))
        return gradient, None


class Scatter(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, tokens: torch.Tensor, kept: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(indices)
        out = tokens.new_empty(tokens.shape)
        _native.scatter_kept(read(tokens), read(kept), read(indices), written(out))
        return out

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        (indices,) = context.saved_tensors
        of_tokens, of_kept = gradient.new_empty(gradient.shape), kept_like(gradient, indices)
        _native.scatter_kept_backward(read(gradient), read(indices), written(of_tokens), written(of_kept))
        return of_tokens, of_kept, None


def gather_kept_tokens(tokens: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """`kept[b, i] = tokens[b, indices[b, i]]`. For the backward pass, a row's indices must be distinct."""
    check_tokens(tokens, indices)
    kept: torch.Tensor = Gather.apply(tokens, as_indices(indices))
    return kept


def scatter_kept_tokens(tokens: torch.Tensor, kept: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """A copy of `tokens` that has `kept` at the indices, which must be distinct within a row."""
    check_tokens(tokens, indices)
    if kept.dtype != tokens.dtype:
        raise UsageError(f"the kept tokens are of {kept.dtype}, but the tokens of {tokens.dtype}.")
    if kept.shape != (expected := (*indices.shape, tokens.shape[2])):
        raise ShapeError(f"the kept tokens have shape {tuple(kept.shape)}, but must have {expected}.")
    out: torch.Tensor = Scatter.apply(tokens, kept, as_indices(indices))
    return out
