"""Runs a test program alone or as one process per rank, within a part's time, and keeps the tally."""

import os
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

SKIPPED = 77
PART_SECONDS = 570

# NCCL refuses two ranks on one GPU unless each thinks it is on a host of its own.
AS_SEPARATE_HOSTS = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
    "NCCL_MAX_CTAS": "2",
}

Command = Sequence[str | Path]


class Runner:
    def __init__(self, gpus: int) -> None:
        self.gpus = gpus
        self.tally: Counter[str] = Counter()
        self.deadline = 0.0

    def begin_part(self, name: str) -> None:
        print(f"== {name}", flush=True)
        self.deadline = time.monotonic() + PART_SECONDS

    def record(self, outcome: str, label: str, detail: str = "") -> None:
        self.tally[outcome] += 1
        print(f"{outcome}: {label}" + (f"\n{detail.strip()[-3000:]}" if detail else ""), flush=True)

    def run(self, label: str, command: Command, settings: dict[str, str] | None = None, processes: int = 0) -> str:
        """With `processes`, that many copies run as ranks. Returns the first one's output, if all passed."""
        with tempfile.TemporaryDirectory() as folder, ExitStack() as files:
            started = []
            for rank in range(max(processes, 1)):
                environment = {**os.environ, **(settings or {})}
                if processes:
                    environment["SHARDWRIGHT_TEST_PROCESS"] = f"{rank} {processes} {folder}"
                if processes > self.gpus:
                    environment |= {**AS_SEPARATE_HOSTS, "NCCL_HOSTID": f"shardwright-{rank}"}
                log = files.enter_context(open(f"{folder}/log{rank}", "w"))
                started.append(subprocess.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT))
            first, status = self._wait(started)
            output = Path(f"{folder}/log{first}").read_text(errors="replace")
        if status == 0:
            self.record("passed", label)
            return output
        self.record(
            "skipped" if status == SKIPPED else "failed", label + (", out of time" if status is None else ""), output
        )
        return ""

    def _wait(self, started: list[subprocess.Popen[bytes]]) -> tuple[int, int | None]:
        """The first rank that failed and its status. Its peers would wait for it, so they are ended."""
        try:
            while time.monotonic() < self.deadline:
                statuses = [process.poll() for process in started]
                for rank, status in enumerate(statuses):
                    if status:
                        return rank, status
                if None not in statuses:
                    return 0, 0
                time.sleep(0.05)
            return 0, None
        finally:
            for process in started:
                process.kill()
                process.wait()
