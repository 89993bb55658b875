"""The command line of tools/explain: main.py ENGINE [OPTION...]."""

import argparse
import os
import shlex
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import picture
import plans
import report
from engine import Refusal, quoted
from request import Request, read_devices, read_dtype, read_extents, read_mesh, read_sharding

T = TypeVar("T")


def parse_options(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="tools/explain",
        description="Shows how the Direct and the Stepwise planner move a tensor from one sharding to another.",
        epilog="example: tools/explain --mesh 8x4 --shape 4096x4096 --from S0,S1 --to S1,S0",
    )
    parser.add_argument("--mesh", required=True, help="the ranks along each mesh axis, as 8x4")
    parser.add_argument("--shape", required=True, help="the global shape, as 4096x4096")
    parser.add_argument("--from", required=True, help="a placement for each axis: S0, Shard(1), R, P, Partial(max)")
    parser.add_argument("--to", required=True, help="likewise")
    parser.add_argument("--dtype", default="float32", help="the element type (default: %(default)s)")
    parser.add_argument("--devices-per-host", default="8", metavar="N", help="for the time (default: %(default)s)")
    parser.add_argument("--title", default="", metavar="TEXT", help="a heading for the text and the picture")
    parser.add_argument("--svg", metavar="FILE", help=f"also draw it; at most {picture.MOST_RANKS} ranks")
    parser.add_argument("--json", action="store_true", help="print JSON, with every copy, in place of the text")
    return parser.parse_args(arguments)


def read_request(engine: str, typed: dict[str, str]) -> Request:
    def read(option: str, reader: Callable[[str], T]) -> T:
        try:
            return reader(typed[option])
        except Refusal as refusal:
            raise Refusal(f"--{option} {quoted(typed[option])}: {refusal}") from None

    mesh = read("mesh", lambda text: read_mesh(engine, text))
    shape = read("shape", lambda text: read_extents(engine, text))
    source, target = (read(side, lambda text: read_sharding(engine, text, mesh, shape)) for side in ("from", "to"))
    return Request(mesh, shape, read("dtype", read_dtype), source, target, read("devices-per-host", read_devices))


def save(name: str, content: bytes) -> None:
    """A file is replaced whole or not at all. A pipe or a device is written to."""
    path = Path(name)
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(content)
            return
        path = Path(os.path.realpath(path))
        draft = path.with_name(f".explain-{os.getpid()}.part")
        try:
            draft.write_bytes(content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise Refusal(f"--svg {quoted(name)} cannot be written: {error.strerror}") from None


def main(engine: str, *arguments: str) -> None:
    options = vars(parse_options(list(arguments)))
    svg, as_json = options.pop("svg"), options.pop("json")
    typed = {name.replace("_", "-"): text for name, text in options.items()}
    request = read_request(engine, typed)
    if svg == "":
        raise Refusal("--svg needs the name of a file")
    if svg and request.ranks > picture.MOST_RANKS:
        raise Refusal(
            f"--svg: a mesh of {request.ranks} ranks is too large to draw; the limit is {picture.MOST_RANKS}. "
            "Leave --svg out, or draw a smaller mesh with the same placements"
        )
    explanation = plans.explain(engine, request, with_pairs=bool(svg), with_copies=as_json)
    if svg:
        command = shlex.join(["tools/explain", *(f"--{name}={text}" for name, text in typed.items() if text)])
        save(svg, picture.Picture(explanation).draw(typed["title"], command))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # `| head` is no error
    shown = report.as_json(explanation, typed) if as_json else report.as_text(explanation, typed["title"])
    sys.stdout.buffer.write(picture.printable(shown).encode() + b"\n")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Refusal as refusal:
        sys.exit(f"explain: {refusal}.")
