"""The back end of torch.distributed. It is a Python class, so that one wheel serves several releases of PyTorch."""

import contextlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd import profiler

from .. import _native
from .._errors import Error, TimeoutError
from .._group import milliseconds
from . import _collectives as collectives
from ._call import Call, flat_input
from ._collectives import Tensors, only
from ._connect import connect
from ._work import NAME, Done, Work, Works, event, limit_of, take


def op_of(opts: Any) -> Any:
    """A group's methods take the options, just the op, or neither."""
    return dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)


def root_of(opts: Any) -> int:
    return int(0 if opts is None else getattr(opts, "rootRank", opts))


def listed(tensors: Any) -> list[torch.Tensor]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def flattened(lists: Sequence[Tensors]) -> list[torch.Tensor]:
    return [tensor for tensors in lists for tensor in tensors]


class Backend(torch._C._distributed_c10d.Backend):  # type: ignore[misc]
    """Later releases of PyTorch ask every group for its back end. No call reaches it."""

    # In PyTorch 2.14, the base class's own call themselves without end.
    supports_coalescing = supports_splitting = supports_time_estimate = supports_shrinking = False
    supports_reconfigure = supports_window = False

    def getBackendName(self) -> str:
        return NAME


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    """PyTorch's own C++ callers find its methods by these names."""

    def __init__(self, given: Any, _: object) -> None:
        super().__init__(given.group_rank, given.group_size)
        members = given.global_ranks_in_group or range(given.group_size)
        self.set_timeout(given.timeout)
        self._group = connect(given.store, given.group_rank, members, given.timeout)
        self._native = self._group._native
        self._works = Works(self._group)
        self._store = given.store
        self._done = Done()
        self._name = str(given.group_id)
        self._description = ""
        if torch.__version__ >= "2.14":  # before that, Python cannot make one
            self._backend = Backend(given.group_rank, given.group_size)
            self._register_backend(torch.device("cpu"), self.BackendType.CUSTOM, self._backend)
            self._set_default_backend(self.BackendType.CUSTOM)

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout, self._limit = timeout, milliseconds(timeout.total_seconds())

    def _run(
        self, opts: Any, outputs: list[torch.Tensor], start: Callable[..., None], *arguments: object
    ) -> Work | Done:
        if not profiler._is_profiler_enabled:
            return self._run_unseen(opts, outputs, start, arguments)
        with event(start.__name__):
            return self._run_unseen(opts, outputs, start, arguments)

    def _run_unseen(
        self, opts: Any, outputs: list[torch.Tensor], start: Callable[..., None], arguments: tuple[object, ...]
    ) -> Work | Done:
        call = Call(self._native, limit_of(getattr(opts, "timeout", None)) or self._limit)
        try:
            start(call, *arguments)
        except Exception:
            # What has been started goes on, and what has not is counted, so that no later call takes its place.
            self._works.add_collective(Work(self._works, call.requests, [], []))
            with contextlib.suppress(Error):
                self._native.skip_call()
            raise
        if getattr(opts, "asyncOp", True):
            return self._works.add_collective(Work(self._works, call.requests, call.last_steps, outputs))
        for request in call.requests:
            request.wait(0)
        if call.last_steps:
            take(call.last_steps)
        return self._done

    def allreduce(self, tensors: Any, opts: Any = None) -> Work | Done:
        outputs = [only(tensors)]
        return self._run(opts, outputs, collectives.all_reduce, outputs, op_of(opts))

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work | Done:
        return self._run(opts, list(tensors), collectives.all_reduce, tensors, op_of(opts))

    def reduce(self, tensors: Any, opts: Any = None) -> Work | Done:
        op = getattr(opts, "reduceOp", dist.ReduceOp.SUM)
        return self._run(opts, listed(tensors), collectives.reduce, tensors, op, root_of(opts))

    def broadcast(self, tensors: Any, opts: Any = None) -> Work | Done:
        return self._run(opts, listed(tensors), collectives.broadcast, tensors, root_of(opts))

    def allgather(self, lists: Any, inputs: Any, opts: Any = None) -> Work | Done:
        if isinstance(inputs, torch.Tensor):
            lists, inputs = [lists], [inputs]
        return self._run(opts, flattened(lists), collectives.all_gather_lists, lists, inputs)

    def allgather_coalesced(self, by_rank: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work | Done:
        return self.allgather(list(zip(*by_rank, strict=True)), inputs, opts)

    def all_gather_single(self, output: torch.Tensor, own: torch.Tensor, opts: Any = None) -> Work | Done:
        return self._run(opts, [output], collectives.all_gather, (output,), (own,))

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work | Done:
        return self._run(opts, list(outputs), collectives.all_gather, outputs, inputs)

    def reduce_scatter(self, outputs: Tensors, lists: Sequence[Tensors], opts: Any = None) -> Work | Done:
        return self._run(opts, list(outputs), collectives.reduce_scatter_lists, outputs, lists, op_of(opts))

    def reduce_scatter_single(self, output: torch.Tensor, terms: torch.Tensor, opts: Any = None) -> Work | Done:
        return self._run(opts, [output], collectives.reduce_scatter, (output,), (terms,), op_of(opts))

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work | Done:
        return self._run(opts, list(outputs), collectives.reduce_scatter, outputs, inputs, op_of(opts))

    def gather(self, lists: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work | Done:
        return self._run(opts, flattened(lists), collectives.gather, lists, inputs, root_of(opts))

    def gather_single(self, output: torch.Tensor, own: torch.Tensor, opts: Any = None) -> Work | Done:
        return self._run(opts, [output], collectives.gather_single, output, own, root_of(opts))

    def scatter(self, outputs: Tensors, lists: Sequence[Tensors], opts: Any = None) -> Work | Done:
        return self._run(opts, list(outputs), collectives.scatter, outputs, lists, root_of(opts))

    def all_to_all_single(
        self,
        output: torch.Tensor,
        own: torch.Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        opts: Any = None,
    ) -> Work | Done:
        return self._run(opts, [output], collectives.all_to_all, output, own, output_splits, input_splits)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work | Done:
        return self._run(opts, list(outputs), collectives.all_to_all_lists, outputs, inputs)

    def barrier(self, opts: Any = None) -> Work | Done:
        return self._run(opts, [], collectives.barrier, self._works.collectives())

    def monitored_barrier(self, timeout: timedelta | float | None = None, wait_all_ranks: bool = False) -> None:
        """Any barrier names a late rank. To name them all, each rank counts in the store how often it has come."""

        def count(rank: int, step: int) -> int:
            return int(self._store.add(f"{NAME}/monitored/{rank}", step))

        opts = dist.BarrierOptions()
        if timeout is not None:
            opts.timeout = timeout
        own = count(self.rank(), 1)
        try:
            self.barrier(opts).wait()
        except TimeoutError as error:
            late = ", ".join(str(rank) for rank in range(self.size()) if wait_all_ranks and count(rank, 0) < own)
            raise TimeoutError(f"{error} The ranks that have not come are: {late}.") if late else error from None

    # Their names before PyTorch 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _start_message(self, incoming: bool, flat: torch.Tensor, peer: int, tag: int) -> list[_native.Request]:
        with event("recv" if incoming else "send"):
            place = flat.data_ptr(), flat.nbytes
            return [_native.start_message(self._native, flat, incoming, peer, tag, *place, self._limit)]

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        requests = self._start_message(False, flat_input(only(tensors)), peer, tag)
        return self._works.add_send(Work(self._works, requests, [], list(tensors)))

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        call = Call(self._native, self._limit)
        requests = self._start_message(True, call.output(only(tensors), is_read=True), peer, tag)
        return self._works.add_receive(Work(self._works, requests, call.last_steps, list(tensors)))

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self.recv(tensors, -1, tag)

    def shutdown(self) -> None:
        self._works.flush()
        self._group.close()

    def abort(self) -> None:
        self._group.close()

    # A group of PyTorch's own keeps these in its C++ back ends.

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")]
