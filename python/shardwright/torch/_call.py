"""One collective of torch.distributed, as native calls on flat memory and the copies around them."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch.distributed import ReduceOp

from .. import _native
from .._errors import ShapeError, UsageError
from .._native import Op, Pattern
from ._tensors import check_unexpanded, plain

ELEMENTS = {getattr(torch, name): number for name, number in _native.ELEMENTS.items() if hasattr(torch, name)}
OPS = {
    ReduceOp.SUM: Op.sum,
    ReduceOp.AVG: Op.avg,
    ReduceOp.MAX: Op.max,
    ReduceOp.MIN: Op.min,
    ReduceOp.PRODUCT: Op.product,
}
OPS_OF_BOOLS = OPS | {ReduceOp.SUM: Op.max, ReduceOp.PRODUCT: Op.min}
BITWISE = {ReduceOp.BAND: torch.bitwise_and, ReduceOp.BOR: torch.bitwise_or, ReduceOp.BXOR: torch.bitwise_xor}


def is_flat(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg())


def flat_input(tensor: torch.Tensor) -> torch.Tensor:
    tensor = plain(tensor)
    return tensor if is_flat(tensor) else tensor.detach().resolve_conj().resolve_neg().contiguous()


def empty(count: int, like: torch.Tensor) -> torch.Tensor:
    return torch.empty(count, dtype=like.dtype, device="cpu")


def joined(parts: list[torch.Tensor]) -> torch.Tensor:
    """Autocast leaves a call alone if it has an output."""
    return torch.cat(parts, out=empty(sum(map(len, parts)), parts[0]))


def element_of(tensor: torch.Tensor) -> tuple[int, int]:
    """The native type, and how many of it make one element. Types that the library lacks move as bytes."""
    known = ELEMENTS.get(tensor.dtype)
    return (ELEMENTS[torch.uint8], tensor.element_size()) if known is None else (known, 1)


def check_fit(name: str, tensor: torch.Tensor, count: int, like: torch.Tensor) -> None:
    if tensor.dtype != like.dtype:
        raise UsageError(f"{name} is of {tensor.dtype}, but must be of {like.dtype} as the other side is.")
    if tensor.numel() != count:
        raise ShapeError(f"{name} has shape {tuple(tensor.shape)}, but must have {count} elements.")


class Call:
    """Tensors that it is given as `flat` have been through `flat_input` or `output`."""

    __slots__ = ("group", "last_steps", "limit", "requests")

    def __init__(self, group: _native.Group, limit: int) -> None:
        self.group = group
        self.limit = limit
        self.requests: list[_native.Request] = []
        self.last_steps: list[Callable[[], object]] = []  # once all requests are complete

    def output(self, tensor: torch.Tensor, is_read: bool = False) -> torch.Tensor:
        tensor = plain(tensor)
        if is_flat(tensor):
            return tensor
        flat = flat_input(tensor) if is_read else empty(tensor.numel(), tensor)
        self.last_steps.append(partial(check_unexpanded(tensor).copy_, flat.view(tensor.shape)))
        return flat

    def counts(self, tensors: Sequence[torch.Tensor], like: torch.Tensor, each: int | None = None) -> list[int]:
        """Of a list with a tensor for each rank."""
        if len(tensors) != self.group.size:
            raise UsageError(f"the list has {len(tensors)} tensors, but the group has {self.group.size} ranks.")
        for number, tensor in enumerate(tensors):
            check_fit(f"tensor {number} of the list", plain(tensor), tensor.numel() if each is None else each, like)
        return [tensor.numel() for tensor in tensors]

    def joined_input(
        self, tensors: Sequence[torch.Tensor], like: torch.Tensor, each: int | None = None
    ) -> torch.Tensor:
        self.counts(tensors, like, each)
        return joined([plain(tensor).detach().reshape(-1) for tensor in tensors])

    def joined_output(
        self, tensors: Sequence[torch.Tensor], like: torch.Tensor, each: int | None = None
    ) -> torch.Tensor:
        counts = self.counts(tensors, like, each)
        flat = empty(sum(counts), like)
        for tensor, part in zip(tensors, flat.split(counts), strict=True):
            self.last_steps.append(partial(check_unexpanded(plain(tensor)).copy_, part.view(tensor.shape)))
        return flat

    def move(
        self, pattern: Pattern, source: torch.Tensor, target: torch.Tensor, count: int, root: int = 0, op: Op = Op.none
    ) -> None:
        """Both are flat, and the whole tensor has `count` elements."""
        element, width = element_of(source)
        self.requests.append(
            _native.start_collective(
                self.group,
                (source, target),
                pattern,
                op,
                root,
                element,
                source.data_ptr(),
                target.data_ptr(),
                count * width,
                self.limit,
            )
        )

    def reduce(self, pattern: Pattern, op: Any, source: torch.Tensor, target: torch.Tensor, root: int = 0) -> None:
        """Both are flat. It comes before the steps that read the target."""
        kind = getattr(op, "op", op)
        known = (OPS_OF_BOOLS if source.dtype is torch.bool else OPS).get(kind)
        if source.dtype not in ELEMENTS:
            raise UsageError(f"{source.dtype} cannot be reduced.")
        if known is not None:
            self.move(pattern, source, target, source.numel(), root, known)
        elif kind == ReduceOp.PREMUL_SUM:
            scaled = (source.detach() * op.__getstate__()[1]).to(source.dtype)
            self.move(pattern, scaled, target, source.numel(), root, Op.sum)
        elif kind in BITWISE and not (source.is_floating_point() or source.is_complex()):
            self._reduce_bits(BITWISE[kind], source, target, pattern is Pattern.reduce_scatter)
        else:
            raise UsageError(f"{source.dtype} cannot be reduced by {kind.name}.")

    def _reduce_bits(self, op: Any, source: torch.Tensor, target: torch.Tensor, scatters: bool) -> None:
        """The library has no such kernels, so every rank gets all the terms."""
        terms = empty(self.group.size * source.numel(), source)
        self.move(Pattern.all_gather, source, terms, terms.numel())
        start = self.group.rank * target.numel() if scatters else 0
        own = terms.view(self.group.size, source.numel())[:, start : start + target.numel()]
        self.last_steps.insert(0, lambda: target.view(-1).copy_(reduce(op, own)))

    def exchange(
        self, source: torch.Tensor, sent: Sequence[int], target: torch.Tensor, received: Sequence[int]
    ) -> None:
        """Both are flat, and the counts are of elements."""
        element, width = element_of(source)
        sent, received = ([count * width for count in counts] for counts in (sent, received))
        self.requests.append(
            _native.start_all_to_all(
                self.group, (source, target), element, source.data_ptr(), sent, target.data_ptr(), received, self.limit
            )
        )

    def gather_uneven(self, own: torch.Tensor) -> list[torch.Tensor]:
        """Every rank's tensor, as one dimension. It waits for their sizes."""
        counts = torch.empty(self.group.size, dtype=torch.int64, device="cpu")
        self.move(Pattern.all_gather, counts.new_tensor([own.numel()]), counts, self.group.size)
        self.requests.pop().wait(0)
        parts = [empty(count, own) for count in counts.tolist()]
        parts[self.group.rank] = flat_input(own).view(-1)
        for root, part in enumerate(parts):
            self.move(Pattern.broadcast, part, part, part.numel(), root)
        return parts

    def sum_sparse(self, tensor: torch.Tensor) -> None:
        """As DDP needs for sparse gradients."""
        own = tensor.detach().coalesce()
        indices, values = self.gather_uneven(plain(own.indices()).t()), self.gather_uneven(own.values())

        def add() -> None:
            places = joined(indices).view(-1, own.sparse_dim()).t()
            terms = joined(values).view(places.shape[1], *own.values().shape[1:])
            total = torch.sparse_coo_tensor(places, terms, own.shape, check_invariants=True).coalesce()
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.copy_(total)

        self.last_steps.append(add)
