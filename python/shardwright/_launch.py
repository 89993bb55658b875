"""Starting the ranks of one host without a launcher."""

import multiprocessing
import signal
import time
import traceback
import uuid
from collections.abc import Callable
from multiprocessing import connection
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar

from ._errors import Error, PeerError, UsageError
from ._group import SECONDS_AFTER_FAILURE, Group, connect, milliseconds

T = TypeVar("T")


def run_rank(
    pipe: connection.Connection, body: Callable[[Group], object], name: str, rank: int, size: int, timeout: float
) -> None:
    """Sends a result and an error, of which one is None."""
    try:
        with connect(name, rank, size, timeout=timeout) as group:
            result = body(group)
        pipe.send((result, None))
    except Exception as error:
        where = f"It was raised on rank {rank}:\n{traceback.format_exc()}"
        error.add_note(where)
        try:
            ForkingPickler.loads(ForkingPickler.dumps(error))
        except Exception:
            error = Error(where)
        print(end="", flush=True)  # since it may be killed once it has reported
        pipe.send((None, error))


def ending_of(rank: int, process: multiprocessing.Process) -> Error:
    process.join()
    code = process.exitcode or 0
    how = f"was killed: {signal.strsignal(-code)}" if code < 0 else f"exited with status {code}"
    return PeerError(f"launch: the process of rank {rank} {how}.")


def launch(size: int, body: Callable[[Group], T], *, timeout: float = 60) -> list[T]:
    """Calls `body(group)` in a new process for each of `size` ranks, and returns their results in order.

    If ranks raise or die, it ends the others and raises the first cause. Processes are started by multiprocessing, so
    call it under `if __name__ == "__main__":`.
    """
    if not 1 <= size <= 1024:
        raise UsageError(f"launch: there are {size} ranks, but there must be from 1 to 1024.")
    milliseconds(timeout)
    name = uuid.uuid4().hex
    processes: list[multiprocessing.Process] = []
    running: dict[Any, int] = {}
    results: dict[int, T] = {}
    causes: list[Exception] = []
    effects: list[Exception] = []  # which follow from another rank's failure
    deadline = None
    try:
        for rank in range(size):
            ours, theirs = multiprocessing.Pipe(duplex=False)
            process = multiprocessing.Process(target=run_rank, args=(theirs, body, name, rank, size, timeout))
            process.start()
            theirs.close()
            processes.append(process)
            running[ours] = rank
        while running and (ready := connection.wait(list(running), deadline and deadline - time.monotonic())):
            pipe: Any = ready[0]
            rank = running.pop(pipe)
            try:
                results[rank], error = pipe.recv()
            except EOFError:
                causes.append(ending_of(rank, processes[rank]))
            else:
                if error is not None:
                    (effects if isinstance(error, PeerError) else causes).append(error)
            if causes or effects:
                deadline = deadline or time.monotonic() + 2 * SECONDS_AFTER_FAILURE
    finally:
        for process in processes:
            if running or causes or effects:
                process.kill()
            process.join()
    if causes or effects:
        raise (causes or effects)[0]
    return [results[rank] for rank in range(size)]
