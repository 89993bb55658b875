"""Checks the NCCL back end on a real GPU, in parts of under ten minutes. Start it through tools/gpu-check."""

import argparse
import importlib.util
import json
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import programs
from programs import ROOT
from running import Runner

MOST_RANKS = 12  # of any test
BANDWIDTH_TARGET = 0.9
PARTS = {
    "kernels": ["kernels", "example"],
    "suites": ["typed", "cuts", "reduction", "running", "backward", "collectives", "gpu", "errors", "misuse"],
    "tokens": ["token_drop", "moe", "moe_graph", "reshard"],
    "sweeps": ["sweep"],
    "conformance": ["conformance"],
    "sanitizer": ["kernels", "token_drop"],
    "bench": ["bench"],
}
MESON_BUILD = ROOT / "build/test/tests"


def list_gpus() -> list[str]:
    if shutil.which("nvidia-smi") is None:
        return []
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False).stdout
    return [line.split(" (UUID")[0] for line in listing.splitlines() if line.startswith("GPU")]


def print_ratios(output: str, rehearsal: bool) -> None:
    times: dict[str, dict[str, float]] = defaultdict(dict)
    for line in output.splitlines():
        if line.startswith("{"):
            row = json.loads(line)
            times[row["workload"]][row["contender"]] = row["median_us"]
        elif line.startswith("skipped"):
            print(line)
    if rehearsal:
        print("These times are the emulator's and mean nothing.")
    for workload, row in times.items():
        ours = row.pop("nccl", None)
        if ours is not None:
            ratios = ", ".join(f"{time / ours:.2f} of {peer}'s speed" for peer, time in row.items())
            missed = not rehearsal and row.get("memcpy", ours) / ours < BANDWIDTH_TARGET
            print(f"{workload:32}{ours:10.1f} us  {ratios}" + (f"  (below {BANDWIDTH_TARGET:.0%})" if missed else ""))


class Check:
    def __init__(self, gpus: int, rehearsal: bool) -> None:
        self.runner = Runner(gpus)
        self.rehearsal = rehearsal
        # The emulator's ranks are threads, so a rehearsal can have only one process.
        self.processes = 0 if rehearsal else MOST_RANKS

    def build(self, names: list[str]) -> dict[str, Path]:
        if not self.rehearsal:
            return programs.build(names, ROOT / "build/gpu-check", ["-arch=native", *programs.nccl_flags()])
        # One program is built as it would be there; the others are those that tools/test has built.
        emulator = MESON_BUILD / "emulator"
        target = ["-arch=compute_80", "--no-compress", "-cudart", "none", f"-L{emulator}", "-lshardwright_emulator"]
        own = [name for name in names if name == "kernels"]
        ready = {
            name: programs.from_meson(name, MESON_BUILD / "backend/nccl", ROOT / "build/gpu-rehearsal")
            for name in names
            if name not in own
        }
        return ready | programs.build(own, ROOT / "build/gpu-rehearsal", [*target, "-Xlinker", f"-rpath={emulator}"])

    def run_part(self, part: str) -> None:
        self.runner.begin_part(part)
        try:
            built = self.build(PARTS[part])
        except programs.BuildError as error:
            self.runner.record("failed", "build", str(error))
            return
        getattr(self, part)(built)

    def kernels(self, built: dict[str, Path]) -> None:
        self.runner.run(
            "kernels", [built["kernels"]], {"SHARDWRIGHT_TEST_THINNING": "20" if self.rehearsal else "1"}, 1
        )
        self.runner.run("example", [built["example"]])

    def suites(self, built: dict[str, Path]) -> None:
        for name, program in built.items():
            # Tests of failures share variables between ranks, so they need threads and a GPU for each.
            self.runner.run(name, [program], processes=0 if name in ("errors", "misuse") else self.processes)
        self.runner.run("running, ordered", [built["running"]], {"SHARDWRIGHT_TEST_NCCL": "ordered"}, self.processes)

    def tokens(self, built: dict[str, Path]) -> None:
        for name, program in built.items():
            self.runner.run(name, [program], processes=self.processes)

    def sweeps(self, built: dict[str, Path]) -> None:
        self.runner.run("sweep", [built["sweep"]], {"SHARDWRIGHT_TEST_THINNING": "16"}, self.processes)

    def conformance(self, built: dict[str, Path]) -> None:
        names = ["torch_faults", "ltd", "moe"] + ([] if self.rehearsal else ["redistribute"])
        for name in names:
            output = self.runner.run(
                name, [built["conformance"], ROOT / f"tests/data/{name}.jsonl"], processes=self.processes
            )
            print("".join(f"{name}: {line}\n" for line in output.splitlines()[-1:]), end="")

    def sanitizer(self, built: dict[str, Path]) -> None:
        """As one process on one GPU, so without the test that splits a draw over ranks."""
        for tool in ("memcheck", "racecheck", "synccheck"):
            if self.rehearsal or shutil.which("compute-sanitizer") is None:
                self.runner.record("skipped", f"{tool}: it needs compute-sanitizer and a real GPU")
                continue
            # NCCL probes the driver with calls that are allowed to fail.
            command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
            self.runner.run(tool, [*command, built["kernels"]], {"SHARDWRIGHT_TEST_THINNING": "10"})
            self.runner.run(f"{tool}, token_drop", [*command, built["token_drop"], "--test-case-exclude=*are split"])

    def bench(self, built: dict[str, Path]) -> None:
        options = ["--rehearse"] if self.rehearsal else []
        output = self.runner.run("benchmarks", [built["bench"], *options])
        if importlib.util.find_spec("torch") is None:
            self.runner.record("skipped", "the PyTorch peer: this Python has no torch")
        else:
            output += self.runner.run("the PyTorch peer", [sys.executable, ROOT / "bench/gpu_torch_peer.py", *options])
        print_ratios(output, self.rehearsal)


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/gpu-check", description=__doc__.split(". ")[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--rehearse", action="store_true", help="run what can be run on the emulator")
    parser.add_argument("--prepare", action="store_true", help="as the only argument: gather .gpu-kit")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}; the parts are {', '.join(PARTS)}")
    if arguments.prepare:
        parser.error("--prepare takes no other argument")
    gpus = ["the emulator"] if arguments.rehearse else list_gpus()
    if not gpus or shutil.which("nvcc") is None:
        print("gpu-check: this needs nvcc and a GPU. With nvcc alone, try --rehearse.", file=sys.stderr)
        return 2

    print("\n".join(gpus))
    check = Check(len(gpus), arguments.rehearse)
    for part in arguments.parts or PARTS:
        check.run_part(part)
    tally = check.runner.tally
    print(f"{tally['passed']} passed, {tally['failed']} failed, {tally['skipped']} skipped")
    return 1 if tally["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
