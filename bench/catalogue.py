"""The workloads, the targets that are set on them, and the table of results."""

import re
import statistics
from collections.abc import Callable
from dataclasses import dataclass

Row = dict[str, float]  # microseconds, by contender
Times = dict[str, Row]

SIZES = ("4KiB", "1MiB", "64MiB")
ON_TWO = ("S0-R", "S1-R", "S0-S1", "P-R", "P-S0", "P-S1", "S0-S1.uneven", "S0-S1.narrow")
ON_FOUR = ("S0S1-S1S0", "S0S0-RS1", "PS0-S1R")
CUTS = ("fused", "units", "cyclic64")
DROP_GOALS = {
    "sample": "25 or more",
    "gather": "1.15 or more",
    "scatter": "2 or more",
    "sort": "above 1",
    "mask": "above 1",
}
BATCHES = ("1000x1KiB", "1000x4KiB", "8x16MiB")
PEERS = ("mpi", "torch", "jax")
OURS = ("threads", "shared", "private")
MESSAGES = ("8B", "256B", "4KiB", "64KiB", "1MiB", "64MiB")
STENCILS = ("2d.dim0/256", "2d.dim0/4096", "2d.dim1/256", "2d.dim1/4096", "3d.dim0/128", "3d.dim1/128", "3d.dim2/128")
CONVERSIONS = ("f32-bf16", "bf16-f32", "f16-bf16", "f32-e4m3", "sum.bf16-f32")

WORKLOADS = [
    *(f"redist/2/{move}/{size}" for size in SIZES for move in ON_TWO),
    *(f"redist/2x2/{move}/{size}" for size in SIZES for move in ON_FOUR),
    *(f"tcp/2x2/{move}/{size}" for size in SIZES[1:] for move in ON_FOUR),
    "transpose/2/S0-S1/64MiB",
    *(f"cut/2/{move}.{cut}/64MiB" for cut in CUTS for move in ("S0-R", "S1-R", "S1-S0", "S0-S1")),
    *(f"pad/1/dim{dim}/64MiB" for dim in (0, 1)),
    *(f"moe/{kind}/t{n}/k{k}" for kind in ("route", "roundtrip", "skewed") for n in (64, 4096) for k in (2, 8)),
    *(f"drop/{kind}" for kind in DROP_GOALS),
    *(f"batch/2/S0-S1.{memory}/{size}" for size in BATCHES for memory in ("shared", "private")),
    "link/2x2/S0S0-RR/64MiB",
    "overlap/2/S0-R/64MiB",
    *(f"send/2/{size}" for size in MESSAGES),
    *(f"halo/2/{stencil}" for stencil in STENCILS),
    *(f"paged/2/{kind}.{ours}/t{n}" for n in (256, 2048) for kind in ("swap", "split") for ours in OURS),
    *(f"convert/2/{kind}.{ours}/{size}" for size in SIZES[1:] for kind in CONVERSIONS for ours in OURS),
    *(f"plan/{move}" for move in ("4096/S0-S1", "4096/S0-R", "4096/P-R", "64x64/PS0-RR", "16x16x16/S0S1R-S1RS0")),
    *(f"compile/{compiler}/first_program" for compiler in ("g++", "clang++-19")),
]


def has_peers(name: str) -> bool:
    return name.startswith(("redist/", "tcp/", "transpose/", "moe/", "drop/"))


def is_reshard(name: str) -> bool:
    return name.startswith(("batch/", "link/"))


def is_loop(name: str) -> bool:
    return name.startswith(("overlap/", "send/", "halo/", "paged/", "convert/"))


def runs_on_mpi(name: str) -> bool:
    return name.startswith(("redist/", "tcp/", "moe/roundtrip/"))


def ranks(name: str) -> int:
    return 4 if "/2x2/" in name or name.startswith("overlap/") else 2


def speed_of(ours: str, among: tuple[str, ...] = PEERS) -> Callable[[Row], float | None]:
    def figure(row: Row) -> float | None:
        peers = [row[peer] for peer in among if peer in row]
        return min(peers) / row[ours] if peers and ours in row else None

    return figure


speed_up = speed_of("threads")


def time_over(other: str) -> Callable[[Row], float | None]:
    return lambda row: row.get("reshard", row.get("threads", 0)) / row[other] if other in row else None


@dataclass(frozen=True)
class Target:
    pattern: str
    meaning: str
    figure: Callable[[Row], float | None]
    combine: Callable[[list[float]], float]
    goal: str


MEAN = statistics.geometric_mean
FASTER = "times the fastest peer's speed"
OVER_MPI = "times the MPI peer's speed"
TARGETS = [
    Target("redist/2/.*/4KiB", FASTER, speed_up, MEAN, "1.3 or more"),
    Target("redist/2/.*/1MiB", FASTER, speed_up, MEAN, "1.8 or more"),
    Target("redist/2/.*/64MiB", FASTER, speed_up, MEAN, "1.8 or more"),
    Target("redist/2/.*/64MiB", "of memcpy's time", time_over("memcpy"), MEAN, "1.15 or less"),
    Target("redist/2/P-.*/64MiB", "of a streaming add's time", time_over("add"), MEAN, "none"),
    Target("redist/2x2/", FASTER, speed_up, MEAN, "1.5 or more"),
    Target("transpose/", FASTER, speed_up, MEAN, "above 1"),
    Target("cut/", "of plain Shard's time, at worst", time_over("plain"), max, "1.2 or less"),
    Target("pad/", "of memcpy's time, at worst", time_over("memcpy"), max, "1.2 or less"),
    Target("moe/roundtrip/", FASTER, speed_up, MEAN, "1.8 or more"),
    Target("moe/route/", FASTER, speed_up, MEAN, "10 or more"),
    Target("moe/skewed/", f"{FASTER}, at worst", speed_up, min, "above 1"),
    *(Target(f"drop/{kind}", FASTER, speed_up, MEAN, goal) for kind, goal in DROP_GOALS.items()),
    Target("redist/2/", f"{FASTER}, for shared", speed_of("shared"), MEAN, "1.7 or more"),
    Target("redist/2/", f"{OVER_MPI}, for private", speed_of("private", ("mpi",)), MEAN, "1.25 or more"),
    Target("moe/roundtrip/", f"{FASTER}, for shared", speed_of("shared"), MEAN, "1.8 or more"),
    Target("moe/roundtrip/", f"{FASTER}, for private", speed_of("private"), MEAN, "1.3 or more"),
    *(
        Target(f"tcp/.*/{size}", f"{OVER_MPI}, for {ours}", speed_of(ours), MEAN, "1 or more")
        for size in SIZES[1:]
        for ours in ("shared", "private")
    ),
    *(
        Target("tcp/", f"{OVER_MPI}, for {ours} at worst", speed_of(ours), min, "1 or more")
        for ours in ("shared", "private")
    ),
    *(
        Target(
            f"batch/.*/{size}",
            "times the speed of a call a tensor, at worst",
            speed_of("reshard", ("plain",)),
            min,
            goal,
        )
        for size, goal in zip(BATCHES, ("3 or more", "3 or more", "1 or more"), strict=True)
    ),
    Target("link/", "of the time without the host map", time_over("plain"), max, "0.6 or less"),
    Target(
        "overlap/",
        "of the shorter of the move and the computation alone",
        lambda row: row["reshard"] / min(row["plain"], row["compute"]),
        max,
        "1.2 or less",
    ),
    *(Target("send/", f"{OVER_MPI}, for {ours} at worst", speed_of(ours), min, "1 or more") for ours in OURS),
    *(Target("halo/", f"{OVER_MPI}, for {ours}", speed_of(ours), MEAN, "1.3 or more") for ours in OURS),
    *(
        Target(f"paged/.*{ours}", "of the dense move's time, at worst", time_over("plain"), max, "1.2 or less")
        for ours in OURS
    ),
    *(
        Target(f"convert/.*/{size}", "of the wider type's time, at worst", time_over("plain"), max, "1 or less")
        for size in SIZES[1:]
    ),
    Target("plan/", "ms, at worst", lambda row: row["threads"] / 1e3, max, "under 5"),
    Target("compile/", "s, at worst", lambda row: row["threads"] / 1e6, max, "under 8"),
    *(
        Target(f"compile/{name}", "of the release's time", time_over("plain"), max, "0.9 or less")
        for name in ("g", "clang")
    ),
]


def measured(target: Target, times: Times) -> list[float]:
    figures = (target.figure(row) for name, row in times.items() if re.match(target.pattern, name))
    return [figure for figure in figures if figure is not None]


def speed_ups(times: Times) -> list[tuple[str, float]]:
    """The targets that are ratios to a peer, with a label for each."""
    return [
        (target.pattern.replace(".*", "*") + "".join(target.meaning.partition(",")[1:]), target.combine(figures))
        for target in TARGETS
        if target.meaning.startswith((FASTER, OVER_MPI)) and (figures := measured(target, times))
    ]


def print_table(times: Times) -> None:
    def cell(value: float | None) -> str:
        return f"{'-':>12}" if value is None else f"{value:12.2f}"

    contenders = ("threads", "shared", "private", "reshard", "memcpy", "add", "plain", *PEERS)
    print(
        f"{'median, in microseconds':36}"
        + "".join(f"{name:>12}" for name in (*contenders, "peer/thread", "ours/limit"))
    )
    for name, row in times.items():
        over_limit = time_over("plain" if "plain" in row else "memcpy")(row)
        print(f"{name:36}" + "".join(map(cell, (*map(row.get, contenders), speed_up(row), over_limit))))
    print()
    for target in TARGETS:
        if figures := measured(target, times):
            total = sum(1 for name in WORKLOADS if re.match(target.pattern, name))
            print(
                f"{target.pattern:20}{target.combine(figures):7.2f} {target.meaning} "
                f"({len(figures)} of {total} workloads; target: {target.goal})"
            )
