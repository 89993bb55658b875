"""What a workload's name stands for, and the timing that the Python peers share.

workloads.hpp reads the same names.
"""

import json
import re
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

SIDES = {"4KiB": 32, "1MiB": 512, "64MiB": 4096}
TURNS = 3
SECONDS_A_TURN = 0.02

Call = Callable[[], object]


@dataclass(frozen=True)
class Workload:
    name: str
    shape: tuple[int, int]
    source: list[str]
    target: list[str]
    transposed: bool


def parse(name: str) -> Workload:
    family, _, move, size = name.split("/")
    pair, _, tag = move.partition(".")
    source, target = (re.findall(r"S\d|R|P", side) for side in pair.split("-"))
    n = SIDES[size]
    shape = {"": (n, n), "uneven": (n + 1, n - 1), "narrow": (n * n // 8, 8)}[tag]
    return Workload(name, shape, source, target, family == "transpose")


def values(shape: tuple[int, ...]) -> npt.NDArray[np.float32]:
    return np.resize(np.arange(65521, dtype=np.float32), shape)


def report(workload: str, contender: str, variant: str, seconds: float) -> None:
    line = {"workload": workload, "contender": contender, "variant": variant, "median_us": seconds * 1e6}
    print(json.dumps(line), flush=True)


def measure(
    contender: str,
    workload: str,
    variants: dict[str, Call],
    time_calls: Callable[[Call, int], float],
    reports: bool = True,
) -> None:
    """Lets the variants take turns. `time_calls(call, n)` gives the seconds per call of n calls."""
    batch = {  # finding this is also the warm-up
        name: max(1, min(50, int(1e-3 / min(time_calls(call, 1) for _ in range(4))))) for name, call in variants.items()
    }
    times: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(TURNS):
        for name, call in variants.items():
            spent = 0.0
            while spent < SECONDS_A_TURN:
                times[name].append(time_calls(call, batch[name]))
                spent += times[name][-1] * batch[name]
    for name, seconds in times.items() if reports else ():
        report(workload, contender, name, statistics.median(seconds))
