"""Finds an NCCL that is new enough: the system's, or that of its Python wheel."""

import ctypes
import importlib.util
import os
import re
import subprocess
from dataclasses import dataclass

OLDEST = (2, 28, 0)


class NcclMissing(Exception):
    pass


@dataclass(frozen=True)
class Nccl:
    home: str | None  # None for the system's

    def compile_flags(self) -> list[str]:
        return [f"-I{self.home}/include"] if self.home else []

    def link_flags(self) -> list[str]:
        return (
            [f"-L{self.home}/lib", "-Xlinker", f"-rpath={self.home}/lib,-l:libnccl.so.2"] if self.home else ["-lnccl"]
        )

    def header_version(self) -> tuple[int, ...]:
        """Empty if there is no header."""
        header = f"{self.home}/include/nccl.h" if self.home else "nccl.h"
        probe = ["nvcc", "-E", "-Xcompiler", "-dM", "-x", "c++", "-include", header, os.devnull]
        macros = subprocess.run(probe, capture_output=True, text=True, check=False).stdout
        found = dict(re.findall(r"#define NCCL_(MAJOR|MINOR|PATCH) (\d+)", macros))
        return tuple(int(found[part]) for part in ("MAJOR", "MINOR", "PATCH") if part in found)

    def describe(self) -> str:
        version = ctypes.c_int()
        try:
            ctypes.CDLL(f"{self.home}/lib/libnccl.so.2" if self.home else "libnccl.so.2").ncclGetVersion(
                ctypes.byref(version)
            )
        except OSError as error:
            return f"NCCL did not load: {error}"
        return f"ncclGetVersion gives {version.value}, from {self.home or 'the system'}"


def find() -> Nccl:
    """The newest, unless NCCL_HOME names one."""
    homes: list[str | None] = [None]
    wheel = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.nccl")
    if wheel and wheel.submodule_search_locations:
        homes += wheel.submodule_search_locations
    if "NCCL_HOME" in os.environ:
        homes = [os.environ["NCCL_HOME"]]
    version, newest = max(((nccl.header_version(), nccl) for nccl in map(Nccl, homes)), key=lambda pair: pair[0])
    if version < OLDEST:
        found = f"the newest here is {'.'.join(map(str, version))}" if version else "none was found"
        raise NcclMissing(f"this needs NCCL 2.28 or later, and {found}. Install it or its wheel, or set NCCL_HOME.")
    return newest
