"""Times Shardwright, its peers and memcpy in turns, and prints ratios. Start it through tools/bench."""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import call_table
import call_turns
import catalogue
import plot

ROOT = Path(__file__).resolve().parent.parent

# Without this, page faults slow the Python peers 2 to 15 times.
KEEP_FREED_MEMORY = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=17179869184:glibc.malloc.arena_max=1"
PEER_ENVIRONMENT = {"GLIBC_TUNABLES": KEEP_FREED_MEMORY, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

# Small moves take three times as long while the cores are far apart, and those between hosts half as long again when
# two busy ranks share a core. So their median needs more samples.
SMALL_TURNS = 5

RELEASE = "16a4fbf"  # whose compile time is the yardstick

SLOW_LINK = {"SHARDWRIGHT_LINK_RATE": "1gbit"}

SKIPPED = 77  # the status of tools/mpirun if it cannot make two hosts

# Ours and the MPI peer if there is one, for the families that have their own.
PROGRAMS = {"moe": ("moe_bench", "moe_mpi_peer"), "drop": ("drop_bench", None)}


@dataclass(frozen=True)
class Timing:
    microseconds: float
    trip_ns: Sequence[float] = ()  # between the cores, before and after, if the program measures that


Samples = dict[tuple[str, str, str], list[Timing]]  # by workload, contender and variant


@dataclass(frozen=True)
class Turn:
    command: list[str]
    environment: dict[str, str]
    setting: str = ""


def under_mpirun(program: Path, names: list[str]) -> list[str]:
    hosts = "two" if names[0].startswith(("tcp/", "link/", "overlap/")) else "one"
    return [str(ROOT / "tools/mpirun"), "openmpi", hosts, str(catalogue.ranks(names[0])), str(program), *names]


def mpi_turns(folder: Path, peer: str, names: list[str]) -> Iterator[Turn]:
    """Ours, and then the peer with and without Open MPI's single-copy path; either can be the faster."""
    if ours := [name for name in names if catalogue.runs_on_mpi(name)]:
        yield Turn(under_mpirun(folder / "mpi_bench", ours), {})
    yield Turn(under_mpirun(folder / peer, names), {})
    yield Turn(under_mpirun(folder / peer, names), {"OMPI_MCA_btl_vader_single_copy_mechanism": "none"}, "two copies")


def loop_turns(folder: Path, names: list[str]) -> Iterator[Turn]:
    if not (folder / "loop_bench").exists():
        return
    if names[0].startswith("overlap/"):
        yield Turn(under_mpirun(folder / "loop_bench", names), SLOW_LINK)
        return
    has_peer = names[0].startswith(("send/", "halo/"))
    for _ in range(SMALL_TURNS if has_peer and not names[0].endswith("64MiB") else 1):
        yield Turn([str(folder / "loop_bench"), "--threads", *names], {})
        yield Turn(under_mpirun(folder / "loop_bench", names), {})
        if has_peer:
            yield from mpi_turns(folder, "loop_mpi_peer", names)


def turns(names: list[str], build: Path, python: str | None) -> Iterator[Turn]:
    """One pass. The latency between cores drifts over seconds, so the C++ contenders alternate closely."""
    groups = defaultdict(list)
    for name in names:
        if not name.startswith("compile"):
            groups[
                name.split("/")[0], catalogue.ranks(name), name.split("/")[2 if name.startswith("moe/") else -1]
            ].append(name)
    for (family, _, size), group in groups.items():
        if catalogue.is_loop(group[0]):
            yield from loop_turns(build / "bench", group)
            continue
        if catalogue.is_reshard(group[0]):
            if (build / "bench/reshard_bench").exists():
                rate = SLOW_LINK if family == "link" else {}
                yield Turn(under_mpirun(build / "bench/reshard_bench", group), rate)
            continue
        ours, peer = PROGRAMS.get(family, ("threads_bench", "mpi_peer"))
        for _ in range(SMALL_TURNS if size in ("4KiB", "t64") or (family, size) == ("tcp", "1MiB") else 1):
            if family != "tcp":
                yield Turn([str(build / "bench" / ours), *group], {})
            if peer and catalogue.has_peers(group[0]) and (build / "bench" / peer).exists():
                yield from mpi_turns(build / "bench", peer, group)
    for ranks in (2, 4):
        chosen = [name for name in names if catalogue.has_peers(name) and catalogue.ranks(name) == ranks]
        chosen = [name for name in chosen if not name.startswith("tcp/")]
        for script in ("torch_peer.py", "jax_peer.py"):
            if chosen and python:
                yield Turn([python, str(ROOT / "bench" / script), str(ranks), *chosen], PEER_ENVIRONMENT)


def take(turn: Turn, samples: Samples) -> None:
    environment = {**os.environ, **turn.environment}
    done = subprocess.run(turn.command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode == SKIPPED:
        print(done.stderr, end="", file=sys.stderr)
    elif done.returncode != 0:
        raise SystemExit(f"bench: {' '.join(turn.command)} failed:\n{done.stderr}")
    for line in done.stdout.splitlines():
        if line.startswith("{"):
            row = json.loads(line)
            samples[row["workload"], row["contender"], row["variant"] + turn.setting].append(
                Timing(row["median_us"], row.get("trip_ns", ()))
            )


def time_compile(name: str, build: Path, samples: Samples) -> None:
    compiler = name.split("/")[1]
    if shutil.which(compiler) is None:
        print(f"skipped {name}: {compiler} is not installed", file=sys.stderr)
        return
    released = build / "released"
    released.mkdir(exist_ok=True)
    archive = subprocess.run(["git", "archive", RELEASE, "include"], cwd=ROOT, capture_output=True, check=False)
    trees = {"threads": ROOT}
    if archive.returncode == 0:
        subprocess.run(["tar", "-x"], cwd=released, input=archive.stdout, check=True)
        trees["plain"] = released
    for contender, tree in trees.items():
        command = [compiler, "-std=c++20", "-O2", "-pthread", f"-I{tree}/include", "examples/first_program.cpp"]
        start = time.perf_counter()
        subprocess.run(
            [*command, "-o", str(build / "timed")], cwd=ROOT, env={**os.environ, "CCACHE_DISABLE": "1"}, check=True
        )
        samples[name, contender, ""].append(Timing((time.perf_counter() - start) * 1e6))
        subprocess.run([build / "timed"], check=True)


def in_one_state(samples: Samples) -> Samples:
    """Of each workload that knows the state of the cores, the turns in the commonest that all its variants have."""
    probed = {key: timings for key, timings in samples.items() if timings[0].trip_ns}
    if not probed:
        return samples
    states = call_table.state_finder(timing.trip_ns for timings in probed.values() for timing in timings)
    shared: dict[str, set[int]] = {}
    for (workload, _, _), timings in probed.items():
        own = {state for timing in timings for state in states(timing.trip_ns)}
        shared[workload] = shared.get(workload, own) & own
    return samples | {
        key: [timing for timing in timings if min(shared[key[0]]) in states(timing.trip_ns)]
        for key, timings in probed.items()
    }


def best_variants(samples: Samples) -> catalogue.Times:
    times: catalogue.Times = defaultdict(dict)
    for (workload, contender, _), passes in samples.items():
        median = statistics.median(timing.microseconds for timing in passes)
        times[workload][contender] = min(median, times[workload].get(contender, median))
    return times


def run(names: list[str], arguments: argparse.Namespace) -> catalogue.Times:
    with_peers = any(catalogue.has_peers(name) for name in names)
    with_mpi = with_peers or any(catalogue.is_reshard(name) or catalogue.is_loop(name) for name in names)
    wishes = [str(int(flag)) for flag in (not arguments.native, with_mpi, with_peers and not arguments.no_python)]
    ready = subprocess.run([ROOT / "bench/prepare", *wishes], stdout=subprocess.PIPE, text=True, check=False)
    if ready.returncode != 0:
        raise SystemExit(ready.returncode)
    folder, *python = ready.stdout.splitlines()

    samples: Samples = defaultdict(list)
    for number in range(arguments.passes):
        print(f"pass {number + 1} of {arguments.passes}", file=sys.stderr)
        for turn in turns(names, Path(folder), python[0] if python else None):
            take(turn, samples)
        for name in names:
            if name.startswith("compile"):
                time_compile(name, Path(folder), samples)
    return best_variants(in_one_state(samples))


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/bench", description=__doc__.split(".")[0])
    parser.add_argument("regex", nargs="?", default="", help="run the workloads whose name it matches")
    parser.add_argument("--json", action="store_true", help="print one line per workload and contender")
    parser.add_argument("--passes", type=int, default=3, help="how often each contender has a turn")
    parser.add_argument("--svg", type=Path, metavar="FILE", help="also draw the ratios to the peers")
    builds = parser.add_mutually_exclusive_group()
    builds.add_argument("--native", action="store_true", help="build us with -march=native, as the peers always are")
    builds.add_argument("--portable", action="store_true", help="build us with plain -O2, which is the default")
    parser.add_argument("--no-python", action="store_true", help="skip PyTorch and JAX")
    arguments = parser.parse_args()
    workloads = call_turns.WORKLOADS + catalogue.WORKLOADS
    try:
        names = [name for name in workloads if re.search(arguments.regex, name)]
    except re.error as error:
        parser.error(f"{arguments.regex!r} is not a regular expression: {error}")
    if not names or arguments.passes < 1:
        parser.error(f"nothing to run. The workloads are: {' '.join(workloads)}")

    chosen_calls = [name for name in names if name in call_turns.WORKLOADS]
    others = [name for name in names if name not in chosen_calls]
    calls = call_turns.run(chosen_calls, arguments.passes) if chosen_calls else []
    times = run(others, arguments) if others else {}
    if arguments.svg:
        bars = (call_table.speed_ups(calls) if calls else []) + catalogue.speed_ups(times)
        arguments.svg.write_text(plot.draw(bars))
    if not arguments.json:
        if calls:
            call_table.print_table(calls)
        if others:
            catalogue.print_table({name: times[name] for name in names if name in times})
        return
    for sample in calls:
        print(json.dumps(asdict(sample) | {"workload": f"calls/{sample.workload}"}))
    for name in names:
        for contender, median in times.get(name, {}).items():
            print(json.dumps({"workload": name, "contender": contender, "median_us": round(median, 3)}))


if __name__ == "__main__":
    main()
