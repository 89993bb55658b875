"""Tensors as the native module takes them."""

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from .. import _native
from .._errors import UsageError


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor whose own memory holds the values, or a refusal."""
    if isinstance(tensor, AsyncCollectiveTensor):
        tensor = tensor.wait()
    if not tensor.is_cpu:
        raise UsageError(
            f"shardwright.torch serves CPU tensors, and was given one on {tensor.device}. "
            "Use a group with another back end for it, such as nccl."
        )
    if tensor.layout is not torch.strided:
        raise UsageError(f"this call takes dense tensors, and was given one with the layout {tensor.layout}.")
    if tensor.data_ptr() == 0 and tensor.numel() > 0:
        raise UsageError(f"a {type(tensor).__name__} has no memory of its own to move. Of a DTensor, pass to_local().")
    return tensor


def check_unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    if (
        any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        and tensor.numel()
    ):
        raise UsageError("an expanded tensor cannot be written to, since its elements share memory. Clone it.")
    return tensor


def values_of(tensor: torch.Tensor) -> torch.Tensor:
    """For DLPack, which has no gradients and no lazy signs."""
    return plain(tensor).detach().resolve_conj().resolve_neg()


def read(tensor: torch.Tensor) -> _native.Array:
    return _native.Array(values_of(tensor).contiguous(), "a tensor", False)


def written(tensor: torch.Tensor) -> _native.Array:
    return _native.Array(tensor, "a result", True)


def as_indices(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise UsageError(f"ids and indices must be integers, and not of {tensor.dtype}.")
    return plain(tensor).long()
