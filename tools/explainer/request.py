"""What is asked about: a mesh, a shape, an element type and two shardings, read from their typed forms."""

import math
import re
from dataclasses import dataclass

from engine import Refusal, ask

MOST_RANKS = 16384

ELEMENT_BYTES = {
    **{f"{kind}{bits}": bits // 8 for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64)},
    **{"bfloat16": 2, "complex64": 8, "complex128": 16},
}
TYPE_NAMES = {"float": "float32", "double": "float64", "half": "float16", "int": "int32", "long": "int64"}
TYPE_PREFIXES = {"f": "float", "fp": "float", "bf": "bfloat", "i": "int", "u": "uint"}


@dataclass(frozen=True)
class Placement:
    kind: str
    dim: int


@dataclass(frozen=True)
class Sharding:
    text: str  # as the library prints it
    placements: list[Placement]


@dataclass(frozen=True)
class Request:
    mesh: list[int]
    shape: list[int]
    dtype: str
    source: Sharding
    target: Sharding
    devices_per_host: int

    @property
    def ranks(self) -> int:
        return math.prod(self.mesh)

    @property
    def element_bytes(self) -> int:
        return ELEMENT_BYTES[self.dtype]


def read_extents(engine: str, text: str) -> list[int]:
    return list(ask(engine, text))


def read_mesh(engine: str, text: str) -> list[int]:
    mesh = read_extents(engine, text)
    if 0 in mesh:
        raise Refusal("every axis needs at least one rank")
    if math.prod(mesh) > MOST_RANKS:
        raise Refusal(f"it has {math.prod(mesh)} ranks. This tool plans for every rank, and takes {MOST_RANKS}")
    return mesh


def read_devices(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", text.strip()):
        raise Refusal("it must be a whole number of 1 or more, with at most 9 digits")
    return int(text)


def read_dtype(text: str) -> str:
    name = re.sub(r"^\w+(\.|::)|_t$|_e\dm\d\w*$", "", text.strip().lower())
    name = TYPE_NAMES.get(name) or re.sub(r"^[a-z]+", lambda kind: TYPE_PREFIXES.get(kind[0], kind[0]), name)
    if name not in ELEMENT_BYTES:
        raise Refusal(f"the element types are {', '.join(ELEMENT_BYTES)}")
    return name


def read_sharding(engine: str, text: str, mesh: list[int], shape: list[int]) -> Sharding:
    read = ask(engine, text, str(mesh), str(shape))
    return Sharding(read["text"], [Placement(**each) for each in read["placements"]])
