"""Runs the calls/ workloads: the collectives and matrix moves, in every form of call, beside the fastest peers."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

COLLECTIVES = (
    "allreduce.f32",
    "allreduce.f32.inplace",
    "allreduce.bf16.inplace",
    "allgather",
    "reducescatter",
    "alltoall",
    "broadcast",
)
MATRIX_MOVES = ("reblock.f64", "regrid.f64", "transpose.f64")
SMALL = [
    *(f"calls/{kind}/{size}" for size in ("64B", "4KiB", "256KiB", "4MiB") for kind in COLLECTIVES),
    *(f"calls/{kind}/n512" for kind in MATRIX_MOVES),
]
LARGE = [
    *(f"calls/{kind}/64MiB" for kind in COLLECTIVES),
    *(f"calls/{kind}/n3000" for kind in MATRIX_MOVES),
    "calls/transpose.f32/n4096",
]
WORKLOADS = SMALL + LARGE

SMALL_TURNS = 3  # in a pass; they are short, and vary more


@dataclass(frozen=True)
class Sample:
    """The medians of one variant's turn, as harness.cpp prints them."""

    workload: str
    contender: str
    kind: str  # ours, library, hand or window
    form: str
    memory: str  # private or own
    right: bool
    repeats: int
    call_us: float
    cycle_us: float
    trip_ns: list[float]  # of a cache line between the cores, before and after


@dataclass(frozen=True)
class Contender:
    name: str
    program: str
    launcher: str = ""  # settings of the environment, and then a command
    argument: str = ""


def contenders() -> list[Contender]:
    """Ours are spread among the peers, so that a slow spell does not fall on one side. {} is the peers' folder."""
    unbound = "--allow-run-as-root --bind-to none -n 2"  # the programs pin their own ranks
    openmpi4 = f"mpirun.openmpi {unbound} --mca oob_tcp_if_include lo --mca pml ob1 --mca btl self,vader"
    openmpi5 = f"{{}}/openmpi5/bin/mpirun {unbound}"
    ob1 = f"{openmpi5} --mca pml ob1 --mca btl self,sm --mca osc sm"
    ucc = (
        f"{openmpi5} -x UCX_TLS=self,sm -x UCC_TLS=ucp,self --mca pml ucx --mca pml_ucx_tls any "
        "--mca pml_ucx_devices any --mca btl self,sm --mca coll_ucc_enable 1 --mca coll_ucc_priority 100"
    )
    hydra = "-launcher fork -iface lo -n 2"
    intel = f"I_MPI_ROOT={{}}/intel I_MPI_FABRICS=shm I_MPI_PIN=0 {{}}/intel/bin/mpiexec.hydra {hydra}"
    as_on_xeon = "I_MPI_SHM=skx_avx512 I_MPI_TUNING_BIN={}/intel/opt/mpi/etc/tuning_skx_shm.dat"
    plain = "BENCH_MEMORY=plain"
    once = f"{plain} BENCH_PERSISTENT=0"
    return [
        Contender("threads-native", "ours-native", argument="threads"),
        Contender("Intel MPI", "intel", intel),
        Contender("Intel MPI, shared heap", "intel", f"BENCH_MEMORY=heap I_MPI_SHM_HEAP=1 {intel}"),
        Contender("Intel MPI, Xeon tuning", "intel", f"{once} {as_on_xeon} {intel}"),
        Contender("Open MPI 5", "openmpi5", ob1),
        Contender("Open MPI 5, two copies", "openmpi5", f"{once} {ob1} --mca smsc ^cma"),
        Contender("window", "openmpi4", f"BENCH_WINDOW=1 {openmpi4}"),
        Contender("threads", "ours", argument="threads"),
        Contender("MPICH 5", "mpich5.0", f"UCX_TLS=self,sm {{}}/mpich5.0/bin/mpiexec {hydra}"),
        Contender("MPICH 4.3", "mpich4.3", f"{plain} UCX_TLS=self,sm {{}}/mpich4.3/bin/mpiexec {hydra}"),
        Contender("ScaLAPACK, COSTA, FFTW", "matrix", ob1),
        Contender("MKL", "mkl", intel),
        Contender("mpi", "ours", openmpi4, "mpi"),
        Contender("processes", "ours", openmpi4, "processes"),
        Contender("Open MPI 4.1", "openmpi4", f"{plain} {openmpi4}"),
        Contender(
            "Open MPI 4.1, two copies", "openmpi4", f"{plain} {openmpi4} --mca btl_vader_single_copy_mechanism none"
        ),
        Contender("Open MPI 5 with UCC", "openmpi5", f"{once} {ucc}"),
    ]


def take_turn(contender: Contender, names: list[str], programs: Path, peers: Path) -> list[Sample]:
    """A peer that fails is left out, and named. A failure of ours ends the run."""
    launcher = [word.replace("{}", str(peers)) for word in contender.launcher.split()]
    environment = {
        **os.environ,
        "BENCH_NAME": contender.name,
        "BENCH_ONLY": " ".join(name.removeprefix("calls/") for name in names),
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "PATH": f"{os.environ['PATH']}:{peers}/intel/bin",
    }
    command = ["timeout", "120", "env", *launcher, str(programs / contender.program), *contender.argument.split()]
    done = subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False
    )
    samples = [Sample(**json.loads(line)) for line in done.stdout.splitlines() if line.startswith('{"workload"')]
    wrong = [sample.workload for sample in samples if not sample.right]
    if contender.program.startswith("ours") and (done.returncode != 0 or wrong or not samples):
        raise SystemExit(f"bench: {contender.name} failed, or was wrong on {wrong}:\n{done.stderr}")
    if done.returncode != 0:
        print(
            f"{contender.name} ended with status {done.returncode}; the rest of its turn is left out", file=sys.stderr
        )
    return samples


def run(names: list[str], passes: int) -> list[Sample]:
    ready = subprocess.run(
        [Path(__file__).with_name("calls") / "prepare"], stdout=subprocess.PIPE, text=True, check=False
    )
    if ready.returncode != 0:
        raise SystemExit(ready.returncode)
    programs, peers = map(Path, ready.stdout.splitlines())
    samples = []
    for number in range(passes):
        print(f"calls: pass {number + 1} of {passes}", file=sys.stderr)
        for sizes in [SMALL] * SMALL_TURNS + [LARGE]:
            chosen = [name for name in names if name in sizes]
            for contender in contenders():
                if chosen and (programs / contender.program).exists():
                    samples += take_turn(contender, chosen, programs, peers)
    return samples
