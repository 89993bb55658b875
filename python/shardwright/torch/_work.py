"""Started calls, as torch.distributed waits for them."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .. import _native
from .._errors import Error, TimeoutError
from .._group import Group, milliseconds
from ._connect import start_thread

NO_TIME = timedelta(0)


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
        self._error: Error | None = None
        self._future: Any = None

    def _end(self, is_done: Callable[[_native.Request], bool]) -> bool:
        try:
            for request in self._requests:
                if not is_done(request):
                    return False
        except Error as error:
            self._error = error
            self._works.remove(self)
            raise
        if self._last_steps:
            with self._works.lock:
                take(self._last_steps)
        self._works.remove(self)
        return True

    def wait(self, timeout: timedelta | None = None) -> bool:
        limit = limit_of(timeout)
        if not self._end(lambda request: request.wait(limit)):
            raise TimeoutError(f"the call is not complete after {limit} ms. It goes on, and can be waited for again.")
        return True

    def is_completed(self) -> bool:
        try:
            return self._end(_native.Request.test)
        except Error:
            return True

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Error | None:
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
        self._awaited: deque[tuple[Work, Any]] = deque()  # with the futures that the thread is to set
        self._thread: threading.Thread | None = None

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
        with contextlib.suppress(Error):
            for work in (*self._collectives, *self._sends):
                work.wait()

    def set_when_ended(self, work: Work, future: Any) -> None:
        # A callback may wait for a future of its own, and no other thread would set that.
        if threading.current_thread() is self._thread or work.is_completed():
            return set_after(work, future)
        with self.lock:
            self._awaited.append((work, future))
            if self._thread is None:
                self._thread = start_thread(self._group, self._set_futures)

    def _set_futures(self) -> None:
        while True:
            with self.lock:
                if not self._awaited:
                    self._thread = None
                    return
            set_after(*self._awaited.popleft())


def set_after(work: Work, future: Any) -> None:
    with contextlib.suppress(Error):
        work.wait()
    future.set_result(None)
