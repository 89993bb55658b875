"""Runs a test program, alone or as one process for each rank, by a deadline and under a watchdog."""

import math
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from results import Results

SKIPPED = 77
SILENT_SECONDS = 150  # a program that prints nothing for so long hangs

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


class OutOfTime(Exception):
    pass


def end(process: subprocess.Popen[str]) -> None:
    """With its children. It was started in a session of its own."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class Deadline:
    def __init__(self, seconds: float = math.inf) -> None:
        self.time = time.monotonic() + seconds

    def seconds_left(self) -> float:
        return max(self.time - time.monotonic(), 0)

    def run(self, command: Sequence[str], folder: Path) -> tuple[int, str]:
        process = subprocess.Popen(
            command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
        )
        try:
            output, _ = process.communicate(timeout=None if math.isinf(self.time) else self.seconds_left())
        finally:
            end(process)
        return process.returncode, output


@dataclass(frozen=True)
class Program:
    command: list[str]
    settings: dict[str, str] = field(default_factory=dict)
    processes: int = 0  # so many copies run as ranks
    under: list[str] = field(default_factory=list)  # a tool that starts it


@dataclass(frozen=True)
class Ending:
    status: int | None  # of the first rank that failed; None if all were silent for too long
    output: str  # that rank's, or else the first's

    def outcome(self) -> str:
        return {0: "passed", SKIPPED: "skipped"}.get(-1 if self.status is None else self.status, "failed")

    def detail(self) -> str:
        hang = f"\nIt printed nothing for {SILENT_SECONDS} s, and was ended." if self.status is None else ""
        return "" if self.status == 0 else self.output + hang

    def tests_passed(self) -> int:
        """Those that doctest finished before its first error."""
        return len(re.findall(r"^\d+\.\d+ s: ", re.split(r"\bERROR: ", self.output)[0], re.MULTILINE))


class Runner:
    def __init__(self, gpus: int, results: Results) -> None:
        self.gpus, self.results = gpus, results
        self.deadline = Deadline()

    def run(self, label: str, program: Program) -> str:
        """Returns the output if it passes now."""
        if self.results.has_passed(label):
            return ""
        ending = self._launch(label, program, [])
        self.results.record(ending.outcome(), label, ending.detail())
        return ending.output if ending.status == 0 else ""

    def run_tests(self, label: str, program: Program, each_alone: bool = False) -> None:
        """For doctest's programs. After a test that fails, hangs or skips, the rest get new processes."""
        if self.results.has_passed(label):
            return
        listing = self._launch(label, Program(program.command, program.settings, min(program.processes, 1)), ["-ltc"])
        names = [line for line in listing.output.splitlines() if not line.startswith(("[doctest]", "====="))]
        if listing.status != 0 or not names:
            self.results.record("failed", label, f"It lists no tests.\n{listing.output}")
            return
        done, passed = 0, 0
        while done < len(names):
            last = done + 1 if each_alone else len(names)
            ending = self._launch(label, program, [f"--first={done + 1}", f"--last={last}", "-aa=1", "--duration"])
            good = last - done if ending.status == 0 else min(ending.tests_passed(), last - done - 1)
            done, passed = done + good, passed + good
            if ending.status != 0:
                self.results.record(ending.outcome(), f"{label}, {names[done]}", ending.detail())
                done += 1
        if passed > 0:
            self.results.record("passed", label if passed == len(names) else f"{label}, the other {passed} tests")

    def _launch(self, label: str, program: Program, options: list[str]) -> Ending:
        command = ["stdbuf", "-oL", *program.under, *program.command, *options]
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            logs = [Path(folder, f"log{rank}") for rank in range(max(program.processes, 1))]
            stack.callback(self._keep, label, command, logs)
            started = []
            for rank, log in enumerate(logs):
                environment = {"NCCL_DEBUG": "WARN", **os.environ, **program.settings}
                if program.processes:
                    environment["SHARDWRIGHT_TEST_PROCESS"] = f"{rank} {program.processes} {folder}"
                if program.processes > self.gpus:
                    environment |= {**AS_SEPARATE_HOSTS, "NCCL_HOSTID": f"shardwright-{rank}"}
                with log.open("w") as file:
                    started.append(
                        subprocess.Popen(
                            command, env=environment, stdout=file, stderr=file, text=True, start_new_session=True
                        )
                    )
                stack.callback(end, started[-1])  # the peers of a rank that failed would wait for it
            rank, status = self._wait(started, logs)
            return Ending(status, logs[rank].read_text(errors="replace"))

    def _keep(self, label: str, command: list[str], logs: list[Path]) -> None:
        for rank, log in enumerate(logs):
            if log.exists():
                self.results.log(f"--- {label}, rank {rank}: {' '.join(command)}\n{log.read_text(errors='replace')}")

    def _wait(self, started: list[subprocess.Popen[str]], logs: list[Path]) -> tuple[int, int | None]:
        printed, watchdog = 0, Deadline(SILENT_SECONDS)
        while watchdog.seconds_left() > 0:
            statuses = [process.poll() for process in started]
            for rank, status in enumerate(statuses):
                if status:
                    return rank, status
            if None not in statuses:
                return 0, 0
            if self.deadline.seconds_left() == 0:
                raise OutOfTime
            if (size := sum(log.stat().st_size for log in logs)) != printed:
                printed, watchdog = size, Deadline(SILENT_SECONDS)
            time.sleep(0.05)
        return 0, None
