"""Builds the GPU test programs with nothing but nvcc, from objects that were compiled ahead if there are any."""

import gzip
import hashlib
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from running import Deadline, OutOfTime

ROOT = Path(__file__).resolve().parent.parent.parent
KIT = ROOT / ".gpu-kit"
OWN_TESTS = {
    "gpu": "nccl/gpu",
    "failure": "nccl/failure",
    "moe_graph": "cuda/moe_graph",
    "peer_own": "peer/peer",
    "peer_streams": "cuda/streams",
    "peer_moe_graph": "cuda/moe_graph",
    "peer_processes": "peer/processes",
}
SUITE = "tests/backend/cuda/suite.cu"
RUNNER = "main"  # doctest's
STANDALONE = {
    "example": ["examples/gpu_program.cu"],
    "bench": ["bench/gpu_bench.cu"],
    "conformance": [SUITE, '-DSHARDWRIGHT_SUITE="conformance/main.cpp"'],
    "peer_example": ["examples/peer_program.cu"],
    RUNNER: ["tests/support/main.cpp"],
}


class BuildError(Exception):
    pass


def source_digest() -> str:
    """By content, since a copy of the checkout has new times."""
    digest = hashlib.sha256()
    for folder in ("include", "tests", "examples", "bench"):
        for path in sorted((ROOT / folder).rglob("*")):
            if path.suffix in (".hpp", ".cpp", ".cuh", ".cu"):
                digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def gather_headers() -> None:
    for library in ("doctest", "nlohmann"):
        shutil.copytree(f"/usr/include/{library}", KIT / "include" / library, dirs_exist_ok=True)


def source_of(name: str) -> list[str]:
    if name in OWN_TESTS:
        return [f"tests/backend/{OWN_TESTS[name]}_test.cu"]
    return STANDALONE.get(name, [SUITE, f'-DSHARDWRIGHT_SUITE="suite/{name.removeprefix("peer_")}_test.cpp"'])


def backend_of(name: str) -> str:
    return "peer" if name.startswith("peer_") else "nccl"


def objects_of(name: str) -> list[str]:
    return [name] if name in STANDALONE else [name, RUNNER]


def from_meson(name: str) -> list[str]:
    """The program that tools/test has built for the emulator, or a suite of the one that has most."""
    backend = backend_of(name)
    built, suite = ROOT / "build/test/tests/backend" / backend, name.removeprefix("peer_")
    own = built / ("conformance_nccl" if name == "conformance" else f"{backend}_{suite}")
    together = built / ("peer_emulated" if name == "peer_processes" else f"{backend}_together")
    if not together.exists():
        raise BuildError("a rehearsal uses the build of tools/test. Run that first.")
    return (
        [str(own)]
        if own.exists()
        else [str(together), f"--source-file=*/{Path(OWN_TESTS.get(name, suite)).name}_test*"]
    )


class Builder:
    def __init__(self, architectures: list[str], compile_flags: list[str], link_flags: list[str]) -> None:
        """An architecture is such as sm_90, or compute_80 for the emulator."""
        self.flags = [f"-gencode=arch={name.replace('sm_', 'compute_')},code={name}" for name in architectures]
        if architectures[0].startswith("compute_"):
            self.flags.append("--no-compress")
        self.compile_flags, self.link_flags = compile_flags, link_flags
        key = "-".join([*architectures, source_digest()])
        self.folder, self.ahead = ROOT / "build/gpu-check" / key, KIT / "objects" / key

    def compile_ahead(self, names: list[str]) -> None:
        for stale in (KIT / "objects").glob("*"):
            if not stale.name.endswith(source_digest()):
                shutil.rmtree(stale)
        self.ahead.mkdir(parents=True, exist_ok=True)
        for made in self._compile_all(names, Deadline()):
            (self.ahead / f"{made.name}.gz").write_bytes(gzip.compress(made.read_bytes()))
            made.unlink()

    def build(self, names: list[str], deadline: Deadline) -> dict[str, list[str]]:
        """The command of each program. What was finished before the deadline is kept for the next try."""
        self._compile_all(names, deadline)
        for name in names:
            objects = [str(self.folder / f"{part}.o") for part in objects_of(name)]
            self._nvcc([*objects, *self.link_flags], self.folder / name, deadline)
        return {name: [str(self.folder / name)] for name in names}

    def _compile_all(self, names: list[str], deadline: Deadline) -> list[Path]:
        self.folder.mkdir(parents=True, exist_ok=True)
        objects = dict.fromkeys(part for name in names for part in objects_of(name))
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            return list(pool.map(lambda name: self._compile(name, deadline), objects))

    def _compile(self, name: str, deadline: Deadline) -> Path:
        made, packed = self.folder / f"{name}.o", self.ahead / f"{name}.o.gz"
        if packed.exists():
            made.write_bytes(gzip.decompress(packed.read_bytes()))
        # Only the benchmark's host code is worth the time that optimising takes. nvcc optimises kernels regardless.
        common = ["-c", "-std=c++20", "-O2" if name == "bench" else "-O0", "-Iinclude", "-Itests", f"-I{KIT}/include"]
        common.append(f'-DSHARDWRIGHT_HARNESS="support/harness_{backend_of(name)}.cuh"')
        self._nvcc([*common, *self.compile_flags, *source_of(name)], made, deadline)
        return made

    def _nvcc(self, arguments: list[str], made: Path, deadline: Deadline) -> None:
        if made.exists():
            return
        partial = made.with_name(f"partial-{made.name}")
        command = ["nvcc", *self.flags, *arguments, "-o", str(partial)]
        try:
            status, output = deadline.run(command, ROOT)
        except subprocess.TimeoutExpired:
            raise OutOfTime from None
        if status != 0:
            hint = "If doctest or nlohmann is missing, run tools/gpu-check --prepare where there is a network."
            raise BuildError(f"{made.name} did not build:\n{output}\n{hint}")
        partial.rename(made)
