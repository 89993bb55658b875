"""Started calls, as torch.distributed waits for them."""

import contextlib
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd import profiler

from .. import _native
from .._errors import TimeoutError
from .._group import Group, milliseconds
from ._connect import start_thread

NAME = "shardwright"
NO_TIME = timedelta(0)
NO_EVENT = contextlib.nullcontext()


def event(name: str) -> Any:
    """For PyTorch's profiler, if that is on."""
    return profiler.record_function(f"{NAME}:{name}") if profiler._is_profiler_enabled else NO_EVENT


def limit_of(timeout: timedelta | None) -> int:
    """PyTorch writes no limit as 0, or as less."""
    return milliseconds(timeout.total_seconds()) if timeout is not None and timeout > NO_TIME else 0


def take(last_steps: list[Callable[[], object]]) -> None:
    with torch.inference_mode():
        for step in last_steps:
            step()
    last_steps.clear()


class Done(dist.Work):  # type: ignore[misc]
    """For a caller that has asked to block."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True


class Work(dist.Work):  # type: ignore[misc]
    def __init__(
        self,
        works: "Works",
        requests: list[_native.Request],
        last_steps: list[Callable[[], object]],
        outputs: list[torch.Tensor],
    ) -> None:
        super().__init__()
        self._works = works
        self._requests = requests
        self._last_steps = last_steps
        self._outputs = outputs
        self._error: Exception | None = None
        self._future: Any = None

    def _end(self, is_done: Callable[[_native.Request], bool]) -> bool:
        try:
            for request in self._requests:
                if not is_done(request):
                    return False
            if self._last_steps:
                with self._works.lock:
                    take(self._last_steps)
        except Exception as error:
            self._error = error
            self._works.remove(self)
            raise
        self._works.remove(self)
        return True

    def wait(self, timeout: timedelta | None = None) -> bool:
        limit = limit_of(timeout)
        with event("wait"):
            if self._end(lambda request: request.wait(limit)):
                return True
        raise TimeoutError(f"the call is not complete after {limit} ms. It goes on, and can be waited for again.")

    def is_completed(self) -> bool:
        try:
            return self._end(_native.Request.test)
        except Exception:
            return True

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def synchronize(self) -> None:
        """On the CPU there are no streams to order."""

    def _source_rank(self) -> int:
        return self._requests[0].sender

    source_rank = _source_rank

    def get_future(self) -> Any:
        # C++ callers such as DDP see an error only if a callback raises it, and not if it is set.
        if self._future is None:
            ended: Any = torch.futures.Future()
            self._future = ended.then(lambda _: self.result())
            self._works.set_when_ended(self, ended)
        return self._future


class Works:
    """A group's work that is under way. Callers may drop theirs, and it goes on."""

    def __init__(self, group: Group) -> None:
        self.lock = threading.RLock()
        self._group = group
        self._collectives: dict[Work, None] = {}  # the oldest first
        self._sends: dict[Work, None] = {}
        self._receives: dict[Work, None] = {}
        self._latest: Setter | None = None  # of a collective's future

    def add_collective(self, work: Work) -> Work:
        return self._add(self._collectives, work)

    def add_send(self, work: Work) -> Work:
        return self._add(self._sends, work)

    def add_receive(self, work: Work) -> Work:
        """It is never tested unasked, which would start its deadline."""
        self._receives[work] = None
        self._group._native.keep_going()
        return work

    def _add(self, works: dict[Work, None], work: Work) -> Work:
        with self.lock:
            while works and next(iter(works)).is_completed():
                pass
            works[work] = None
        self._group._native.keep_going()
        return work

    def remove(self, work: Work) -> None:
        with self.lock:
            for works in (self._collectives, self._sends, self._receives):
                works.pop(work, None)

    def collectives(self) -> list[Work]:
        return list(self._collectives)

    def flush(self) -> None:
        """Waits for all that peers may depend on."""
        with contextlib.suppress(Exception):
            for work in (*self._collectives, *self._sends):
                work.wait()

    def set_when_ended(self, work: Work, future: Any) -> None:
        if work.is_completed():
            future.set_result(None)
            return
        with self.lock:
            is_in_turn = work in self._collectives and not getattr(this_thread, "is_setter", False)
            setter = Setter(self._latest if is_in_turn else None)
            self._latest = setter if is_in_turn else self._latest
            start_thread(self._group, setter.run, work, future)


this_thread = threading.local()


class Setter:
    """The thread of one future, whose callbacks may wait for any other.

    Callbacks may also start collectives, which all ranks must do in one order. So it lets those of the collective
    before run first, unless they take so long that they may be waiting for this one.
    """

    PATIENCE_SECONDS = 1.0

    def __init__(self, before: "Setter | None") -> None:
        self._before = before
        self._has_ended = threading.Event()
        self._has_set = threading.Event()

    def run(self, work: Work, future: Any) -> None:
        this_thread.is_setter = True
        before, self._before = self._before, None
        if before is not None:
            before._has_ended.wait()
        with contextlib.suppress(Exception):
            work.wait()
        self._has_ended.set()
        if before is not None:
            before._has_set.wait(self.PATIENCE_SECONDS)
        future.set_result(None)
        self._has_set.set()
