"""Times the Python package and gloo in turns, under torchrun. Start it through tools/python bench."""

import argparse
import functools
import itertools
import math
import os
import re
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from package_workloads import Step, Workload, collective, decoding, syncing

SIZES = {"4KiB": 4 << 10, "1MiB": 1 << 20, "64MiB": 64 << 20}  # of the whole tensor
SECONDS_A_BATCH = 0.05
WARMING_STEPS = 12  # gloo's heap grows for several, and its page faults would count against it

worlds = itertools.count()


def seconds_each(step: Step, count: int) -> float:
    """On the slowest rank."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(count):
        step()
    taken = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(taken, dist.ReduceOp.MAX)
    return float(taken) / count


def turn(store: Any, backend: str, workload: Workload) -> tuple[float, object]:
    """Transformers uses the world's back end, so each turn has a world of its own. Returns a time and a result."""
    own = dist.PrefixStore(str(next(worlds)), store)
    dist.init_process_group(backend, store=own, rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"]))
    step = workload()
    result = [tensor.clone() for tensor in step()]
    count = math.ceil(SECONDS_A_BATCH / min(seconds_each(step, 1) for _ in range(WARMING_STEPS)))
    seconds = statistics.median(seconds_each(step, count) for _ in range(3))
    dist.destroy_process_group()
    return seconds, result


def workloads() -> Iterator[tuple[str, Workload]]:
    for label, size in SIZES.items():
        for name in ("all-reduce", "all-gather", "reduce-scatter"):
            yield f"{name}/{label}", functools.partial(collective, name, size)
    yield "llama", decoding
    yield "sync", syncing


def tune() -> None:
    """Where cores are few, gloo's threads preempt one another, and its small calls take eight times as long."""
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) >= int(os.environ["WORLD_SIZE"]):
        os.sched_setaffinity(0, {cores[int(os.environ["RANK"])]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the workloads that it matches")
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--untuned", action="store_true", help="leave the scheduler and malloc as torchrun has them")
    options = parser.parse_args()
    if not options.untuned:
        tune()
    store, rank, size = next(dist.rendezvous("env://"))
    lines = [f"{f'{size} ranks':24}{'ours, us':>12}{'gloo, us':>12}{'times as fast':>15}"]
    by_size: dict[str, list[float]] = {}
    for name, workload in workloads():
        if not re.search(options.pattern, name):
            continue
        times = []
        for _ in range(options.turns):
            seconds, results = zip(*(turn(store, each, workload) for each in ("shardwright", "gloo")), strict=True)
            torch.testing.assert_close(*results, rtol=0, atol=0)
            times.append(seconds)
        ours, theirs = map(statistics.median, zip(*times, strict=True))
        lines.append(f"{name:24}{ours * 1e6:12.1f}{theirs * 1e6:12.1f}{theirs / ours:15.2f}")
        by_size.setdefault(name.rpartition("/")[2], []).append(theirs / ours)
    for label, ratios in by_size.items():
        if len(ratios) > 1:
            lines.append(f"{f'geometric mean/{label}':48}{statistics.geometric_mean(ratios):15.2f}")
    if rank == 0:
        print(*lines, sep="\n", flush=True)


if __name__ == "__main__":
    main()
