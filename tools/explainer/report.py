"""An explanation as text for people, and as JSON for programs."""

import json
import math
from collections.abc import Iterator

from plans import Explanation, Plan
from request import Request

UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")


def rounded(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:.0f}"


def size(request: Request, elements: int) -> str:
    count = elements * request.element_bytes
    power = min(max(count.bit_length() - 1, 0) // 10, len(UNITS) - 1)
    return f"{rounded(count / 1024**power)} {UNITS[power]}" if count else "0"


def duration(microseconds: float) -> str:
    scale, unit = (1e6, "s") if microseconds >= 1e6 else (1e3, "ms") if microseconds >= 1e3 else (1, "\u00b5s")
    return f"{rounded(microseconds / scale)} {unit}" if microseconds else "0"


def setting(request: Request) -> str:
    shape, mesh = ("x".join(map(str, extents)) for extents in (request.shape, request.mesh))
    whole = "empty" if 0 in request.shape else size(request, math.prod(request.shape))
    return f"{shape} {request.dtype} ({whole}) on mesh {mesh}, {request.devices_per_host} devices a host"


def table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        row[0].ljust(widths[0]) + "".join(f"  {c:>{w}}" for c, w in zip(row[1:], widths[1:], strict=True))
        for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)


def round_names(plan: Plan) -> Iterator[str]:
    begun: list[str] = []
    for each in plan.rounds:
        if each.collective and each.axes:
            name = f"{each.collective} on {'axis' if len(each.axes) == 1 else 'axes'} {', '.join(map(str, each.axes))}"
            parts = each.collective_rounds
            begun = [f"{name}, {part + 1} of {parts}" if parts > 1 else name for part in range(parts)]
        yield begun.pop(0) if begun else "sends and receives" if any(each.sent) else "local"


def as_text(explanation: Explanation, title: str) -> str:
    request, plans, bound = explanation.request, explanation.plans, explanation.bound

    def sizes(*elements: int) -> list[str]:
        return [size(request, each) for each in elements]

    heading = [title, f"{explanation.source.text} -> {explanation.target.text}", setting(request)]
    summary = [
        ["", *(plan.planner for plan in plans), "lower bound"],
        ["rounds with traffic", *(str(sum(any(each.sent) for each in plan.rounds)) for plan in plans), ""],
        ["most that a rank receives", *sizes(*(plan.most_received for plan in plans), bound.most_received)],
        ["most that a rank sends", *sizes(*(plan.most_sent for plan in plans)), ""],
        ["traffic of all ranks", *sizes(*(plan.total for plan in plans), bound.total)],
        ["workspace of a rank", *sizes(*(plan.workspace for plan in plans)), ""],
        ["modelled time", *(duration(plan.microseconds) for plan in plans), ""],
    ]
    rounds = []
    for plan in plans:
        rounds += [[""] * 4, [plan.planner, "most received", "most sent", "time"]]
        for number, (name, each) in enumerate(zip(round_names(plan), plan.rounds, strict=True)):
            figures = [*sizes(max(each.received), max(each.sent)), duration(each.microseconds)]
            rounds.append([f"  round {number}: {name}", *(figures if any(each.sent) else [""] * 3)])
    return "\n".join([*filter(None, heading), "", table(summary), table(rounds)])


def as_json(explanation: Explanation, typed: dict[str, str]) -> str:
    request = explanation.request
    width = request.element_bytes
    plans = {
        plan.planner: {
            "most_received_bytes": plan.most_received * width,
            "most_sent_bytes": plan.most_sent * width,
            "total_bytes": plan.total * width,
            "workspace_bytes": plan.workspace * width,
            "microseconds": plan.microseconds,
            "rounds": [
                {"name": name, "microseconds": each.microseconds, "divisor": each.divisor, "copies": each.copies}
                for name, each in zip(round_names(plan), plan.rounds, strict=True)
            ],
        }
        for plan in explanation.plans
    }
    bound = explanation.bound
    return json.dumps(
        {
            "typed": typed,
            "mesh": request.mesh,
            "shape": request.shape,
            "dtype": request.dtype,
            "from": vars(explanation.source),
            "to": vars(explanation.target),
            "bound": {"most_received_bytes": bound.most_received * width, "total_bytes": bound.total * width},
            "plans": plans,
        }
    )
