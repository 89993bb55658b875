"""Builds the GPU test programs with nothing but nvcc, and finds NCCL wherever it is."""

import importlib.util
import os
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent.parent
OWN_TESTS = {"gpu": "gpu_test.cu", "moe_graph": "moe_graph_test.cu"}
STANDALONE = {"example": "examples/gpu_program.cu", "bench": "bench/gpu_bench.cu"}


class BuildError(Exception):
    pass


def nccl_flags() -> list[str]:
    """The system's NCCL, or else that of its Python wheel. NCCL_HOME overrides both."""
    home = os.environ.get("NCCL_HOME")
    if home is None:
        probe = ["nvcc", "-E", "-x", "c++", "-include", "nccl.h", os.devnull]
        if subprocess.run(probe, capture_output=True, check=False).returncode == 0:
            return ["-lnccl"]
        wheel = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.nccl")
        if not wheel or not wheel.submodule_search_locations:
            raise BuildError("NCCL was not found. Install it or its Python wheel, or set NCCL_HOME.")
        home = next(iter(wheel.submodule_search_locations))
    return [f"-I{home}/include", f"-L{home}/lib", "-Xlinker", f"-rpath={home}/lib,-l:libnccl.so.2"]


def sources(name: str) -> list[str]:
    if name in STANDALONE:
        return [STANDALONE[name]]
    if name in OWN_TESTS:
        return [f"tests/backend/nccl/{OWN_TESTS[name]}", "tests/support/main.cpp"]
    if name == "conformance":
        return ["tests/backend/nccl/suite.cu", '-DSHARDWRIGHT_SUITE="conformance/main.cpp"']
    return ["tests/backend/nccl/suite.cu", f'-DSHARDWRIGHT_SUITE="suite/{name}_test.cpp"', "tests/support/main.cpp"]


def from_meson(name: str, built: Path, folder: Path) -> Path:
    """The program that tools/test has built, or a script that picks the suite from the one that has most."""
    own, together = built / ("conformance_nccl" if name == "conformance" else f"nccl_{name}"), built / "nccl_together"
    if not together.exists():
        raise BuildError("a rehearsal uses the build of tools/test. Run that first.")
    if own.exists():
        return own
    folder.mkdir(parents=True, exist_ok=True)
    script = folder / f"{name}.sh"
    script.write_text(f'#!/bin/sh\nexec {shlex.quote(str(together))} "--source-file=*/{name}_test*" "$@"\n')
    script.chmod(0o755)
    return script


def newest_source() -> float:
    folders = ("include", "tests", "examples", "bench")
    return max(path.stat().st_mtime for folder in folders for path in (ROOT / folder).rglob("*.[ch]*"))


def build(names: list[str], folder: Path, target: list[str]) -> dict[str, Path]:
    """`target` holds the flags that choose the architecture and the libraries."""
    folder.mkdir(parents=True, exist_ok=True)
    changed = newest_source()
    common = ["nvcc", "-std=c++20", "-O1", "-Iinclude", "-Itests", "-I.gpu-kit/include"]
    common.append('-DSHARDWRIGHT_HARNESS="support/harness_nccl.cuh"')

    def build_one(name: str) -> Path:
        program = folder / name
        if not program.exists() or program.stat().st_mtime < changed:
            command = [*common, *sources(name), *target, "-o", str(program)]
            done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
            if done.returncode != 0:
                hint = "If doctest or nlohmann is missing, run tools/gpu-check --prepare where there is a network."
                raise BuildError(f"{name} did not build:\n{done.stderr[-4000:]}\n{hint}")
        return program

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return dict(zip(names, pool.map(build_one, names), strict=True))
