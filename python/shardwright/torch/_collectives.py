"""What each collective of torch.distributed does with its tensors."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from .. import _native
from .._errors import ShapeError, UsageError
from .._native import Pattern
from ._call import Call, check_fit, empty, flat_input

Tensors = Sequence[torch.Tensor]


def only(tensors: Any) -> Any:
    """PyTorch's lists once had an entry for each of a rank's devices."""
    if isinstance(tensors, torch.Tensor):
        return tensors
    if len(tensors) != 1:
        raise UsageError(f"the call takes a list of one, and was given {len(tensors)}.")
    return tensors[0]


def all_reduce(call: Call, tensors: Tensors, op: Any) -> None:
    for tensor in tensors:
        if tensor.is_sparse and op == torch.distributed.ReduceOp.SUM:
            call.sum_sparse(tensor)
        else:
            flat = call.output(tensor, is_read=True)
            call.reduce(Pattern.all_reduce, op, flat, flat)


def reduce(call: Call, tensors: Tensors, op: Any, root: int) -> None:
    if call.group.rank == root:
        flat = call.output(only(tensors), is_read=True)
        call.reduce(Pattern.reduce, op, flat.detach().clone(), flat, root)
    else:
        flat = flat_input(only(tensors))
        call.reduce(Pattern.reduce, op, flat, empty(0, flat), root)


def broadcast(call: Call, tensors: Tensors, root: int) -> None:
    flat = flat_input(only(tensors)) if call.group.rank == root else call.output(only(tensors))
    call.move(Pattern.broadcast, flat, flat, flat.numel(), root)


def all_gather(call: Call, outputs: Tensors, inputs: Tensors) -> None:
    for output, own in zip(outputs, map(flat_input, inputs), strict=True):
        check_fit("all_gather: the output", output, call.group.size * own.numel(), own)
        call.move(Pattern.all_gather, own, call.output(output), output.numel())


def all_gather_lists(call: Call, lists: Sequence[Tensors], inputs: Tensors) -> None:
    for outputs, own in zip(lists, map(flat_input, inputs), strict=True):
        counts = call.counts(outputs, own)
        check_fit("all_gather: the input", own, counts[call.group.rank], own)
        if len(set(counts)) == 1:
            call.move(Pattern.all_gather, own, call.joined_output(outputs, own), sum(counts))
            continue
        for root, output in enumerate(map(call.output, outputs)):
            call.move(Pattern.broadcast, own, output, counts[root], root)


def reduce_scatter(call: Call, outputs: Tensors, inputs: Tensors, op: Any) -> None:
    for output, terms in zip(outputs, map(flat_input, inputs), strict=True):
        check_fit("reduce_scatter: the input", terms, call.group.size * output.numel(), output)
        call.reduce(Pattern.reduce_scatter, op, terms, call.output(output))


def reduce_scatter_lists(call: Call, outputs: Tensors, lists: Sequence[Tensors], op: Any) -> None:
    for output, inputs in zip(outputs, lists, strict=True):
        counts = call.counts(inputs, output)
        check_fit("reduce_scatter: the output", output, counts[call.group.rank], output)
        terms, flat = call.joined_input(inputs, output), call.output(output)
        if len(set(counts)) == 1:
            call.reduce(Pattern.reduce_scatter, op, terms, flat)
            continue
        for root, part in enumerate(terms.split(counts)):
            call.reduce(Pattern.reduce, op, part, flat if root == call.group.rank else empty(0, flat), root)


def gather(call: Call, lists: Sequence[Tensors], inputs: Tensors, root: int) -> None:
    own = flat_input(only(inputs))
    output = call.joined_output(only(lists), own, own.numel()) if call.group.rank == root else own
    call.move(Pattern.gather, own, output, call.group.size * own.numel(), root)


def gather_single(call: Call, output: torch.Tensor, own: torch.Tensor, root: int) -> None:
    own, count = flat_input(own), call.group.size * own.numel()
    if call.group.rank == root:
        check_fit("gather: the output", output, count, own)
    call.move(Pattern.gather, own, call.output(output), count, root)


def scatter(call: Call, outputs: Tensors, lists: Sequence[Tensors], root: int) -> None:
    own = call.output(only(outputs))
    whole = call.joined_input(only(lists), own, own.numel()) if call.group.rank == root else own
    call.move(Pattern.scatter, whole, own, call.group.size * own.numel(), root)


def counts_of(name: str, tensor: torch.Tensor, splits: Sequence[int], ranks: int) -> list[int]:
    """Of elements, from those of rows."""
    rows = tensor.shape[0] if tensor.dim() > 0 else 1
    if not splits and rows % ranks != 0:
        raise ShapeError(f"all_to_all: the {name} has {rows} rows, which {ranks} ranks cannot share equally.")
    splits = splits or [rows // ranks] * ranks
    if len(splits) != ranks or sum(splits) != rows or min(splits) < 0:
        raise ShapeError(f"all_to_all: {list(splits)} does not split the {name}'s {rows} rows among {ranks} ranks.")
    return [count * math.prod(tensor.shape[1:]) for count in splits]


def all_to_all(
    call: Call, output: torch.Tensor, own: torch.Tensor, output_splits: Sequence[int], input_splits: Sequence[int]
) -> None:
    check_fit("all_to_all: the output", output, output.numel(), own)
    sent = counts_of("input", own, input_splits, call.group.size)
    received = counts_of("output", output, output_splits, call.group.size)
    call.exchange(flat_input(own), sent, call.output(output), received)


def all_to_all_lists(call: Call, outputs: Tensors, inputs: Tensors) -> None:
    like = inputs[0] if inputs else torch.empty(0)
    sent, received = call.counts(inputs, like), call.counts(outputs, like)
    call.exchange(call.joined_input(inputs, like), sent, call.joined_output(outputs, like), received)


def barrier(call: Call, earlier: Sequence[Any]) -> None:
    """As in gloo, the outputs of the `earlier` work are complete after it."""
    call.requests.append(_native.start_barrier(call.group, (), call.limit))
    call.last_steps += [work.wait for work in earlier]
