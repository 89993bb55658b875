"""What is asked about: a mesh, a shape, an element type and two shardings, read from their typed forms."""

import math
import re
from dataclasses import dataclass, replace

from terms import CLOSERS, INVISIBLE, Refusal, Term, quoted, read_number, read_terms

MOST_EXTENTS = 8
MOST_RANKS = 16384

ELEMENT_BYTES = {
    **{f"{kind}{bits}": bits // 8 for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64)},
    **{"bfloat16": 2, "complex64": 8, "complex128": 16},
}
TYPE_NAMES = {"float": "float32", "double": "float64", "half": "float16", "int": "int32", "long": "int64"}
TYPE_PREFIXES = {"f": "float", "fp": "float", "bf": "bfloat", "i": "int", "u": "uint"}

OPS = {op: op for op in ("sum", "avg", "max", "min", "product")} | {"mean": "avg", "prod": "product"}
UNIT_CUTS = ("units", "repeated", "blockcyclic", "strided")
PLACEMENTS = "Shard(dim) or S0, Replicate or R, and Partial or P"


@dataclass(frozen=True)
class Segment:
    rule: str = "chunks"
    values: tuple[int, ...] = ()
    extent: int | None = None


@dataclass(frozen=True)
class Placement:
    kind: str
    dim: int = 0
    op: str = ""
    cut: tuple[Segment, ...] = (Segment(),)


@dataclass(frozen=True)
class Sharding:
    placements: list[Placement]
    order: list[int]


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


def read_extents(text: str) -> list[int]:
    """`8x4`, `8, 4`, `(8, 4)`, `Mesh<8, 4>`, `dp=8, tp=4` and the like."""
    inner = re.sub(INVISIBLE, "", text).strip().lower()
    inner = re.sub(r"^(torch\.size|(\w+::)?(mesh|shape))\s*(?=[(\[<{])", "", inner)
    while inner[:1] in CLOSERS and inner.endswith(CLOSERS[inner[0]]):
        inner = inner[1:-1].strip()
    inner = re.sub(r"\b[a-z_]+\s*=\s*", "", inner).removesuffix(",")
    if not inner:
        raise Refusal("it is empty. Write extents as 8x4")
    # One kind of separator only, so that 4,096x4,096 is not read as four extents.
    separator = next((each for each in (",", r"[x\u00d7\u2715\u2a2f*]") if re.search(each, inner)), r"\s+")
    parts = [part.strip() for part in re.split(separator, inner)]
    for part in parts:
        if not re.fullmatch(r"[0-9]+", part):
            fault = f"{quoted(part)} is not a whole number of 0 or more" if part else "a number is missing"
            raise Refusal(f"{fault}. Write extents as 8x4 or as 8,4")
    if len(parts) > MOST_EXTENTS:
        raise Refusal(f"it has {len(parts)} extents, and the limit is {MOST_EXTENTS}")
    return [read_number(part) for part in parts]


def read_mesh(text: str) -> list[int]:
    mesh = read_extents(text)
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


def numbers_of(term: Term, count: int | None, example: str) -> list[int]:
    """Its arguments, which must be `count` numbers, or one or more if that is None."""
    numbers = [argument for argument in term.arguments if isinstance(argument, int)]
    if len(numbers) != len(term.arguments) or (not numbers if count is None else len(numbers) != count):
        raise Refusal(f"{quoted(term.typed)} is written as {example}")
    return numbers


def read_rule(term: Term | int) -> Segment:
    if isinstance(term, int) or term.name not in ("chunks", "sizes", "weights", *UNIT_CUTS):
        raise Refusal(
            f"{term if isinstance(term, int) else quoted(term.typed)} is not a cut. A Shard has one dimension, and "
            "perhaps one of Chunks, Units, Repeated, Sizes, Weights, BlockCyclic, Strided and Segments"
        )
    count, example = (0, "") if term.name == "chunks" else (1, "<2>") if term.name in UNIT_CUTS else (None, "<1, 3>")
    return Segment(term.name, tuple(numbers_of(term, count, term.typed + example)))


def read_segment(term: Term | int) -> Segment:
    match term.arguments if isinstance(term, Term) and term.name == "segment" else []:
        case [int(extent)] if extent >= 0:
            return Segment(extent=extent)
        case [int(extent), rule] if extent >= 0:
            return replace(read_rule(rule), extent=extent)
    raise Refusal("Segments takes one or more of Segment<extent> and Segment<extent, cut>")


def read_shard(term: Term, dims: int) -> Placement:
    cut: tuple[Segment, ...]
    if term.name == "stridedshard" or term.typed.lower() == "_s":  # as PyTorch prints it
        dim, pieces = numbers_of(term, 2, f"{term.typed}(dim, split_factor)")
        cut = (Segment("strided", (pieces,)),)
    else:
        match term.arguments:
            case [int(dim)]:
                cut = (Segment(),)
            case [int(dim), Term(name="segments") as segments]:
                cut = tuple(map(read_segment, segments.arguments or [segments]))
            case [int(dim), rule]:
                cut = (read_rule(rule),)
            case _:
                raise Refusal(f"{quoted(term.typed)} needs a tensor dimension, as in Shard(0) or S0")
    if not -dims <= dim < dims:
        raise Refusal(f"the shape has no dimension {dim}; it has {dims}, counted from 0. It is not a mesh axis")
    return Placement("shard", dim % dims, cut=cut)


def read_placement(term: Term | int, dims: int) -> Placement:
    if isinstance(term, int):
        raise Refusal(f"the number {term} is not a placement. Those are {PLACEMENTS}")
    if term.name in ("s", "shard", "stridedshard"):
        return read_shard(term, dims)
    if term.name in ("r", "replicate", "replicated"):
        numbers_of(term, 0, "R or Replicate(), once for each mesh axis")
        return Placement("replicate")
    if partial := re.fullmatch(rf"(?:p|partial|partialof)({'|'.join(OPS)})?", term.name):
        match term.arguments:
            case []:
                return Placement("partial", op=OPS[partial[1] or "sum"])
            case [Term(name=op, arguments=[])] if op in OPS and not partial[1]:
                return Placement("partial", op=OPS[op])
        raise Refusal(f"{quoted(term.typed)} takes one reduction: sum, avg, max, min or product")
    raise Refusal(f"{quoted(term.typed) if term.typed else 'an inner list'} is not a placement. Those are {PLACEMENTS}")


def spell_out(term: Term | int) -> list[Term | int]:
    """`RS0`, as DTensor prints placements, is R and then S0."""
    if isinstance(term, int) or not re.fullmatch(r"[rp]+([rp]|_?s)", term.typed.lower()):
        return [term]
    *first, last = re.findall(r"_?.", term.typed)
    return [*map(Term, first), Term(last, term.arguments)]


def read_sharding(text: str, axes: int, dims: int) -> Sharding:
    terms = read_terms(text)
    while len(terms) == 1 and isinstance(terms[0], Term) and terms[0].name in ("", "sharding"):
        terms = terms[0].arguments
    order = list(range(axes))
    if terms and isinstance(terms[-1], Term) and terms[-1].name == "cutorder":
        order = numbers_of(terms[-1], None, "CutOrder<1, 0>")
        terms.pop()
    if sorted(order) != list(range(axes)):
        raise Refusal(f"CutOrder must name each mesh axis from 0 to {axes - 1} once")
    placements = [read_placement(each, dims) for term in terms for each in spell_out(term)]
    if len(placements) != axes:
        raise Refusal(f"it needs one placement for each mesh axis, so {axes}, and has {len(placements)}. Use R to fill")
    return Sharding(placements, order)
