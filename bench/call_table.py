"""The figures of the calls/ workloads: our speed over the fastest peer's, and the targets that are set on it.

A virtual machine's cores are sometimes near and sometimes far apart, so each turn records a cache line's round trip.
Two variants are compared by their turns in the same state, and in the commoner state if both have one there.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import geometric_mean, median
from typing import NamedTuple

from call_turns import Sample

COMMONER, RARER, ANY = range(3)
Speeds = dict[str, float]  # by workload


class Variant(NamedTuple):
    contender: str
    kind: str
    form: str
    memory: str


def state_finder(all_trips: Iterable[Sequence[float]]) -> Callable[[Sequence[float]], list[int]]:
    """From the round trips before and after a turn to the states that it counts in."""
    trips = sorted(trip for pair in all_trips for trip in pair)
    near, far = trips[len(trips) // 50], trips[len(trips) * 9 // 10]
    if far <= 2 * near:
        return lambda _: [COMMONER, ANY]
    border = (near * far) ** 0.5
    mostly_near = median(trips) < border

    def states(pair: Sequence[float]) -> list[int]:
        before, after = (trip < border for trip in pair)
        return [COMMONER if before == mostly_near else RARER, ANY] if before == after else [ANY]

    return states


class Times:
    """Medians in microseconds, by workload, variant and state. A variant that was ever wrong has none."""

    def __init__(self, samples: list[Sample], cycle: bool = False) -> None:
        states = state_finder(sample.trip_ns for sample in samples)
        turns: dict[tuple[str, Variant], dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
        self.wrong = set()
        for sample in samples:
            key = sample.workload, Variant(sample.contender, sample.kind, sample.form, sample.memory)
            if not sample.right:
                self.wrong.add(key)
            for state in states(sample.trip_ns):
                turns[key][state].append(sample.cycle_us if cycle else sample.call_us)
        self.of: dict[str, dict[Variant, dict[int, float]]] = defaultdict(dict)
        for (workload, variant), by_state in turns.items():
            if (workload, variant) not in self.wrong:
                self.of[workload][variant] = {state: median(values) for state, values in by_state.items()}

    def against(self, workload: str, ours: Variant, window: bool = False) -> tuple[float, Variant] | None:
        """Our speed over the fastest peer's, and that peer. On private memory, only peers on the same count."""
        own = self.of[workload].get(ours)
        ratios = []
        for peer, theirs in self.of[workload].items():
            counts = peer.kind != "ours" and (window or peer.kind != "window") and ours.memory in ("own", peer.memory)
            if own and counts:
                state = min(own.keys() & theirs.keys())
                ratios.append((theirs[state] / own[state], peer))
        return min(ratios, default=None)

    def speeds(self, contender: str, memory: str = "private", form: str = "prepared", window: bool = False) -> Speeds:
        found = {name: self.against(name, Variant(contender, "ours", form, memory), window) for name in self.of}
        return {name: best[0] for name, best in found.items() if best}


def mean(speeds: Speeds) -> float:
    return geometric_mean(speeds.values()) if speeds else float("nan")


def over(ours: Speeds, base: Speeds) -> float:
    return mean({name: ours[name] / base[name] for name in ours if name in base})


def by_group(speeds: Speeds) -> dict[str, float]:
    groups: dict[str, Speeds] = defaultdict(dict)
    for name, speed in speeds.items():
        kind, size = name.split("/")
        groups[size if size[0] != "n" else "transpose" if "transpose" in kind else "block-cyclic"][name] = speed
    return {group: mean(members) for group, members in groups.items()}


def columns(samples: list[Sample]) -> dict[str, Speeds]:
    times = Times(samples)
    return {
        "threads": times.speeds("threads"),
        "MPI, your buffers": times.speeds("mpi"),
        "MPI, our tensors": times.speeds("mpi", "own"),
        "threads, over a window": times.speeds("threads", "own", window=True),
    }


def speed_ups(samples: list[Sample]) -> list[tuple[str, float]]:
    """For the plot: each group's mean, and the worst workload of each column."""
    bars = []
    for title, speeds in columns(samples).items():
        bars += [(f"{title}: {group}", speed) for group, speed in by_group(speeds).items()]
        if speeds:
            worst = min(speeds, key=speeds.__getitem__)
            bars.append((f"{title}: worst, {worst}", speeds[worst]))
    return bars


def targets(samples: list[Sample]) -> list[tuple[str, float, float]]:
    """Each one's name, figure and least value."""
    times = Times(samples)
    threads = times.speeds("threads")
    rows = [
        ("threads, prepared, the caller's buffers", mean(threads), 1.45),
        ("the same, in its worst group of sizes", min(by_group(threads).values()), 1.0),
        ("the same, charged for writing and reading", mean(Times(samples, cycle=True).speeds("threads")), 1.15),
        ("threads, our tensors, with the window", mean(times.speeds("threads", "own", window=True)), 0.95),
        ("MPI, prepared, the caller's buffers", mean(times.speeds("mpi")), 1.0),
        ("MPI, prepared, our tensors", mean(times.speeds("mpi", "own")), 1.3),
        ("threads, over our -march=native build", over(threads, times.speeds("threads-native")), 0.95),
    ]
    for memory, name in ("private", "the caller's buffers"), ("own", "our tensors"):
        rows.append(
            (f"processes over MPI, {name}", over(times.speeds("processes", memory), times.speeds("mpi", memory)), 1.0)
        )
    for ours in ("threads", "mpi"):
        for form, memory, least in ("oneshot", "private", 0.9), ("redistribute", "own", 0.8):
            ratio = over(times.speeds(ours, memory, form), times.speeds(ours, memory))
            rows.append((f"{ours}, {form} over prepared", ratio, least))
    return rows


def print_table(samples: list[Sample]) -> None:
    times = Times(samples)
    for workload, variant in sorted(times.wrong):
        print(f"left out for a wrong result: {workload}, {variant.contender}, {variant.form}")
    table = columns(samples)
    print(f"{'calls/: speed over the fastest peer':36}" + "".join(f"{title:>24}" for title in table) + "  fastest peer")
    for name in times.of:
        best = times.against(name, Variant("threads", "ours", "prepared", "private"))
        cells = "".join(f"{speeds.get(name, float('nan')):24.2f}" for speeds in table.values())
        print(f"{name:36}{cells}  " + (f"{best[1].contender}: {best[1].form}" if best else ""))
    print()
    for group in by_group(table["threads"]):
        print(f"{group:36}" + "".join(f"{by_group(speeds)[group]:24.2f}" for speeds in table.values()))
    print(f"{'workloads lost':36}" + "".join(f"{sum(s < 1 for s in speeds.values()):24}" for speeds in table.values()))
    print(f"\nOn {len(times.of)} workloads, with {median(s.trip_ns[0] for s in samples):.0f} ns between the cores:")
    for name, figure, least in targets(samples):
        print(f"{name:44}{figure:7.2f} (target: {least} or more)")
