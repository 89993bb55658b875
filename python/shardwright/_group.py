"""The processes that make calls together."""

import math
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from typing import Self

from . import _native
from ._errors import UsageError

SECONDS_AFTER_FAILURE = 1.0  # that a rank stays, so that its peers learn the cause


def milliseconds(seconds: float) -> int:
    if not seconds > 0:
        raise UsageError(f"the timeout is {seconds} seconds, but must be above 0.")
    return math.ceil(min(seconds, 1e9) * 1000)


def finish(native: _native.Group, threads: list[threading.Thread], timeout: float) -> None:
    deadline = time.monotonic() + (timeout if native.close() else SECONDS_AFTER_FAILURE)
    for thread in threads:
        if thread is not threading.current_thread():
            thread.join(deadline - time.monotonic())


class Group:
    """One rank's handle to its peers. `connect` and `launch` make one. It closes when it is dropped, or at exit."""

    def __init__(self, native: _native.Group, timeout: float) -> None:
        self._native = native
        self._threads: list[threading.Thread] = []  # they end when it closes, having sent all that was left
        self._reshards: OrderedDict[Hashable, _native.Reshard] = OrderedDict()
        self._finish = weakref.finalize(self, finish, native, self._threads, min(timeout, threading.TIMEOUT_MAX))

    @property
    def rank(self) -> int:
        return self._native.rank

    @property
    def size(self) -> int:
        return self._native.size

    def barrier(self) -> None:
        """Returns once every rank has called it."""
        _native.start_barrier(self._native, (), 0).wait(0)

    def close(self) -> None:
        """Leaves the group. Peers that still wait for this rank get a PeerError."""
        self._finish()
        self._reshards.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def connect(name: str | None = None, rank: int = 0, size: int = 1, *, timeout: float = 60) -> Group:
    """Joins the `size` processes of this user and host that give the same `name`, and waits for them.

    With no name, all three come from the variables that torchrun or srun has set. `timeout` is how many seconds this
    and every later call waits for a peer.
    """
    if name is None:
        if (rank, size) != (0, 1):
            raise UsageError("connect: a rank and a size need a name too, by which the ranks find one another.")
        name, rank, size = _native.from_environment()
    if not name:
        raise UsageError("connect: the name is empty.")
    group = Group(_native.group_by_name(name, rank, size, milliseconds(timeout)), timeout)
    group._native.open()
    return group
