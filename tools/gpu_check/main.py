"""Checks the GPU back ends on a real GPU, in commands of nine minutes. Start it through tools/gpu-check."""

import argparse
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import nccl
import programs
from parts import PROGRAMS, Parts
from programs import ROOT, Builder, BuildError
from results import Results
from running import Deadline, OutOfTime, Runner

COMMAND_SECONDS = 540
FIRST_PART_SECONDS = 180
UNFINISHED = 3  # the exit status if nothing failed, but time ran out


def list_gpus() -> list[tuple[str, str]]:
    """The name and the architecture of each."""
    if shutil.which("nvidia-smi") is None:
        return []
    query = ["nvidia-smi", "--query-gpu=name,compute_cap", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True, check=False)
    rows = [line.rsplit(", ", 1) for line in done.stdout.splitlines() if done.returncode == 0]
    return [(name, f"sm_{capability.replace('.', '')}") for name, capability in rows]


def prepare(architecture: str | None, parts: list[str]) -> None:
    programs.gather_headers()
    if architecture:
        names = [name for part in parts for name in PROGRAMS[part]]
        Builder([architecture], nccl.find().compile_flags(), []).compile_ahead(names)
    size = sum(path.stat().st_size for path in programs.KIT.rglob("*") if path.is_file())
    print(f"Gathered {size / 2**20:.1f} MiB in .gpu-kit. Copy the checkout with that folder to the GPU's machine.")


def check(parts: list[str], gpus: list[tuple[str, str]], logs: Path, seconds: float, rehearsal: bool) -> int:
    budget = Deadline(seconds)
    library = nccl.find()
    emulator = ROOT / "build/test/tests/emulator"
    emulated = ["-cudart", "none", f"-L{emulator}", "-lshardwright_emulator", "-Xlinker", f"-rpath={emulator}"]
    builder = Builder(
        sorted({architecture for _, architecture in gpus}),
        library.compile_flags(),
        emulated if rehearsal else library.link_flags(),
    )
    machine = [*(f"{name} ({architecture})" for name, architecture in gpus), library.describe()]
    print("\n".join(machine))
    subject = {"machine": machine, "sources": programs.source_digest(), "seed": os.environ.get("SHARDWRIGHT_TEST_SEED")}
    results = Results(logs, subject)
    runner = Runner(len(gpus), results)
    for part in parts:
        results.begin_part(part)
        limit = FIRST_PART_SECONDS if part == "kernels" and seconds <= COMMAND_SECONDS else math.inf
        runner.deadline = Deadline(min(limit, budget.seconds_left()))
        try:
            # A rehearsal builds its first part as a visit would, and takes the rest from tools/test.
            if rehearsal and part != "kernels":
                built = {name: programs.from_meson(name) for name in PROGRAMS[part]}
            else:
                built = builder.build(PROGRAMS[part], runner.deadline)
            getattr(Parts(runner, rehearsal), part)(built)
        except BuildError as error:
            results.log(f"{error}\n")
            results.record("failed", "build", str(error))
        except OutOfTime:
            results.record("unfinished", "out of time. The same command goes on from here")
    tally = results.tally
    print(", ".join(f"{tally[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped", "unfinished")))
    print(f"The logs and results.json are in {logs}")
    return 1 if tally["failed"] else UNFINISHED if tally["unfinished"] else 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/gpu-check", description=__doc__.split(". ")[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PROGRAMS)}; by default all")
    parser.add_argument(
        "--logs", type=Path, metavar="DIR", help="where logs and results go; what passed there is not run again"
    )
    parser.add_argument("--seconds", type=float, help=f"the time for the whole command; {COMMAND_SECONDS} on a GPU")
    parser.add_argument("--rehearse", action="store_true", help="run on the emulator")
    parser.add_argument("--prepare", action="store_true", help="only gather .gpu-kit, which needs a network")
    parser.add_argument("--arch", metavar="SM", help="with --prepare: also compile the parts, such as for sm_90")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.parts) - set(PROGRAMS):
        parser.error(f"there is no part {unknown.pop()!r}; the parts are {', '.join(PROGRAMS)}")
    if arguments.arch and not arguments.prepare:
        parser.error("--arch goes with --prepare")
    parts = arguments.parts or list(PROGRAMS)
    gpus = [("the emulator", "compute_80")] if arguments.rehearse else list_gpus()
    compiles = arguments.arch or not arguments.prepare
    if (compiles and shutil.which("nvcc") is None) or not (gpus or arguments.prepare):
        print("gpu-check: this needs nvcc and a GPU. With nvcc alone, try --rehearse.", file=sys.stderr)
        return 2
    try:
        if arguments.prepare:
            prepare(arguments.arch, parts)
            return 0
        logs = arguments.logs or ROOT / "build" / ("gpu-rehearsal" if arguments.rehearse else "gpu-logs")
        if arguments.rehearse and not arguments.logs:
            shutil.rmtree(logs, ignore_errors=True)
        seconds = arguments.seconds or (math.inf if arguments.rehearse else COMMAND_SECONDS)
        return check(parts, gpus, logs, seconds, arguments.rehearse)
    except (nccl.NcclMissing, BuildError, OSError) as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
