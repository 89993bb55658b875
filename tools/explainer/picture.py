"""An explanation as an SVG picture: who holds what before and after, and who sends how much to whom."""

import bisect
import colorsys
import itertools
import math
import re
import textwrap
from xml.etree import ElementTree

from plans import Explanation, Plan, Side
from report import duration, setting, size
from request import Sharding
from tiles import Edge, edges_of, tiles_of

MOST_RANKS = 256

INK, FAINT, PAPER, EMPTY = "#1f2328", "#59636e", "#ffffff", "#f1f3f5"
FEW_COLOURS = ("#a5cdf0", "#f8c784", "#a6dbb4", "#d3b8ea", "#f4aeb0", "#9edde0", "#ebe390", "#cfc3b6")
SHADES = ("#a3c6ea", "#72a7dc", "#3f80c4", "#235fa3", "#123f78")
MARGIN = 20
GUTTER = 36  # left of a panel, for its labels
HEADING = 62  # above it
FOOTING = 40  # below it
GLYPH = 0.58  # a character's width, as a part of the font's size


def number(value: float) -> str:
    return f"{round(value, 2):g}"


def printable(text: str) -> str:
    """XML has no way to write most control characters, or bytes that are not UTF-8."""
    return re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]", "\ufffd", text)


def fitted(text: str, width: float, font: float) -> str:
    room = int(width / (GLYPH * font))
    return text if len(text) <= room else text[: room - 1] + "\u2026"


def wrapped(text: str, width: float, font: float) -> list[str]:
    return textwrap.wrap(text, int(width / (GLYPH * font)), max_lines=3, placeholder="\u2026")


def add(parent: ElementTree.Element, tag: str, text: str = "", **values: float | str) -> ElementTree.Element:
    named = {
        name.replace("_", "-"): value if isinstance(value, str) else number(value) for name, value in values.items()
    }
    element = ElementTree.SubElement(parent, tag, named)
    element.text = printable(text) or None
    return element


def write(parent: ElementTree.Element, text: str, x: float, y: float, font: float = 11, **values: str) -> None:
    add(parent, "text", text, x=x, y=y, font_size=font, **values)


def write_within(parent: ElementTree.Element, choices: list[str], box: tuple[float, ...], fill: str = INK) -> None:
    """The first of `choices` that fits the box legibly, if any does. A tall box takes it sideways."""
    x, y, width, height = box
    if min(width, height) < 8:
        return
    for text, turned in itertools.product(choices, (False, True)):
        along, across = (height, width) if turned else (width, height)
        font = math.floor(min(14, 0.85 * across, (along - 4) / (GLYPH * len(text))))
        if font >= 8:
            x, y = x + width / 2, y + height / 2
            turn = {"transform": f"rotate(-90 {number(x)} {number(y)})"} if turned else {}
            return write(parent, text, x, y + 0.35 * font, font, text_anchor="middle", fill=fill, **turn)


def series(ranks: list[int], joint: str) -> str:
    steps = {after - before for before, after in itertools.pairwise(ranks)}
    if len(ranks) > 4 and len(steps) == 1:
        return joint.join([str(ranks[0]), str(ranks[1]), "\u2026", str(ranks[-1])])
    return joint.join(map(str, ranks))


class Picture:
    def __init__(self, explanation: Explanation) -> None:
        self.explanation = explanation
        self.request = explanation.request
        self.ranks = self.request.ranks
        self.side = 184 if self.ranks <= 4 else 400 if self.ranks <= 32 else 640 if self.ranks <= 128 else 768
        self.edges = edges_of(explanation)
        # Each shade's largest amount. Both planners share them.
        amounts = sorted({amount for plan in explanation.plans for row in plan.pairs for amount in row if amount})
        count = min(len(amounts), len(SHADES))
        self.levels = [amounts[(level + 1) * len(amounts) // count - 1] for level in range(count)]
        self.exact = count == len(amounts)

    def colour(self, rank: int) -> str:
        """A few ranks get colours far apart. Many get hues in order, so that a cut shows as a gradient."""
        if self.ranks <= len(FEW_COLOURS):
            return FEW_COLOURS[rank]
        channels = colorsys.hls_to_rgb((0.58 + 0.9 * rank / self.ranks) % 1, 0.8, 0.62)
        return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)

    def shade(self, level: int) -> int:
        """The palest is used last, since small cells hardly show in it."""
        return ((3,), (2, 4), (1, 2, 4), (1, 2, 3, 4), (0, 1, 2, 3, 4))[len(self.levels) - 1][level]

    def holder_labels(self, holders: list[int], sharding: Sharding) -> list[str]:
        """From the fullest to the shortest. Terms of one sum are joined by a plus, and replicas by a comma."""
        sums: dict[tuple[int, ...], list[int]] = {}
        mesh = self.request.mesh
        others = [axis for axis, placement in enumerate(sharding.placements) if placement.kind != "partial"]
        for rank in holders:
            sums.setdefault(tuple(rank // math.prod(mesh[axis + 1 :]) % mesh[axis] for axis in others), []).append(rank)
        if len(sums) == len(holders):
            return [series(holders, ", "), *([f"{holders[0]}, \u2026"] if len(holders) > 1 else [])]
        each = [series(terms, "+") for terms in sums.values()]
        return [", ".join(each), *([f"{each[0]}, \u2026"] if len(each) > 1 else []), f"{holders[0]}+\u2026"]

    def edge_label(self, edge: Edge) -> str:
        extents = [self.request.shape[dim] for dim in edge.dims]
        return ", within it ".join(
            f"dim {dim} ({extent if shown == extent else f'first {shown} of {extent}'})"
            for dim, shown, extent in zip(edge.dims, edge.shown, extents, strict=True)
        )

    def frame(self, panel: ElementTree.Element, title: str, subtitle: str, down: str, across: str) -> None:
        write(panel, title, 0, -44, 14, font_weight="bold")
        write(panel, fitted(subtitle, self.side + GUTTER, 11), 0, -27)
        middle = self.side / 2
        down, across = (fitted(label, self.side + GUTTER, 11) for label in (down, across))
        write(panel, across, middle, -10, text_anchor="middle", fill=FAINT)
        write(panel, down, -middle, -10, text_anchor="middle", fill=FAINT, transform="rotate(-90)")

    def draw_holdings(self, panel: ElementTree.Element, title: str, side: Side, sharding: Sharding) -> None:
        self.frame(panel, title, side.text, *map(self.edge_label, self.edges))
        if 0 in self.request.shape:
            add(panel, "rect", width=self.side, height=self.side, fill=EMPTY)
            return write_within(panel, ["empty"], (0, 0, self.side, self.side))
        for row, column, holders in tiles_of(side, *self.edges):
            box = x, y, width, height = tuple(
                self.side * part for part in (column.start, row.start, column.length, row.length)
            )
            tile = add(panel, "rect", x=x, y=y, width=width, height=height, fill=self.colour(holders[0]))
            if min(width, height) >= 4:
                tile.attrib |= {"stroke": PAPER, "stroke-width": "1.5" if min(width, height) >= 12 else "0.5"}
            labels = self.holder_labels(holders, sharding)
            add(tile, "title", f"{'rank' if len(holders) == 1 else 'ranks'} {labels[0]}")
            write_within(panel, labels, box)

    def draw_ranks(self, panel: ElementTree.Element, strip: float, cell: float) -> None:
        """A strip of the ranks' colours along the top and the left, numbered where there is room."""
        every = next(step for step in (1, 2, 4, 8, 16) if step * cell >= 22)
        for rank in range(self.ranks):
            add(panel, "rect", x=strip + rank * cell, width=cell, height=strip - 2, fill=self.colour(rank))
            add(panel, "rect", y=strip + rank * cell, width=strip - 2, height=cell, fill=self.colour(rank))
        for rank in range(0, self.ranks, every):
            middle = strip + rank * cell + (cell / 2 if every == 1 else max(cell / 2, 4))
            write(panel, str(rank), middle, strip / 2 + 2.5, 10, text_anchor="middle")
            write(panel, str(rank), strip / 2 - 1, middle + 3.5, 10, text_anchor="middle")

    def draw_traffic(self, panel: ElementTree.Element, plan: Plan) -> None:
        total = f"{size(self.request, plan.total)} in all, modelled {duration(plan.microseconds)}"
        self.frame(panel, plan.planner, total if plan.total else "nothing travels", "from rank", "to rank")
        strip = 18 if self.ranks <= 100 else 24
        cell = (self.side - strip) / self.ranks
        self.draw_ranks(panel, strip, cell)
        grid = add(panel, "g", transform=f"translate({strip} {strip}) scale({cell:.5f})")
        add(grid, "rect", width=self.ranks, height=self.ranks, fill=EMPTY)
        outlines = [""] * len(self.levels)
        for sender, row in enumerate(plan.pairs):
            for receiver, amount in enumerate(row):
                if amount:
                    level = bisect.bisect_left(self.levels, amount)
                    outlines[level] += f"M{receiver} {sender}h1v1h-1z"
                    box = (strip + receiver * cell, strip + sender * cell, cell, cell)
                    write_within(panel, [size(self.request, amount)], box, PAPER if self.shade(level) >= 2 else INK)
        for level, outline in enumerate(outlines):
            if outline:
                add(grid, "path", d=outline, fill=SHADES[self.shade(level)])
        # Lines part all ranks if there is room, and else the coordinates of the first axis.
        step = 1 if cell >= 8 else self.ranks // self.request.mesh[0]
        if step * cell >= 8 and step < self.ranks:
            lines = "".join(f"M{at} 0v{self.ranks}M0 {at}h{self.ranks}" for at in range(step, self.ranks, step))
            add(grid, "path", d=lines, stroke=PAPER, stroke_width=f"{1 / cell:.5f}")

    def draw_legend(self, root: ElementTree.Element, width: float, y: float) -> None:
        x = width - MARGIN
        for level, amount in reversed(list(enumerate(self.levels))):
            label = ("" if self.exact else "\u2264 ") + size(self.request, amount)
            x -= GLYPH * 11 * len(label)
            write(root, label, x, y, fill=FAINT)
            add(root, "rect", x=x - 15, y=y - 9.5, width=11, height=11, fill=SHADES[self.shade(level)])
            x -= 25
        if self.levels:
            write(root, "sent from one rank to another:", x, y, fill=FAINT, text_anchor="end")

    def draw(self, title: str, description: str) -> bytes:
        explanation = self.explanation
        columns = 4 if self.ranks <= 4 else 2
        width = 2 * MARGIN + columns * (GUTTER + self.side) - GUTTER // 2
        move = f"{explanation.source.text} -> {explanation.target.text}"
        fits = all(
            fitted(side.text, self.side + GUTTER, 11) == side.text for side in (explanation.source, explanation.target)
        )
        room = width - 2 * MARGIN
        lines = wrapped(title, room, 17)
        notes = wrapped(setting(self.request), room, 12) + wrapped("" if fits else move, room, 12)
        top = MARGIN + 22 * len(lines) + 16 * len(notes) + 6
        pitch = HEADING + self.side + FOOTING
        height = top + 4 // columns * pitch

        root = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {width} {height}")
        root.attrib |= {"width": str(width), "height": str(height), "fill": INK, "role": "img"}
        root.set("font-family", "Helvetica, Arial, sans-serif")
        add(root, "title", title or move)
        add(root, "desc", description)
        add(root, "rect", width=width, height=height, rx=6, fill=PAPER)
        left = MARGIN + GUTTER // 2
        for index, line in enumerate(lines):
            write(root, line, left, MARGIN + 14 + 22 * index, 17, font_weight="bold")
        for index, line in enumerate(notes):
            write(root, line, left, top + 6 - 16 * (len(notes) - index), 12, fill=FAINT)

        corners = ((left + i % columns * (GUTTER + self.side), top + HEADING + i // columns * pitch) for i in range(4))
        before, after, *others = (add(root, "g", transform=f"translate({x} {y})") for x, y in corners)
        self.draw_holdings(before, "Before", explanation.source, self.request.source)
        self.draw_holdings(after, "After", explanation.target, self.request.target)
        for panel, plan in zip(others, explanation.plans, strict=True):
            self.draw_traffic(panel, plan)
        write(before, "numbers are the ranks that hold each block", 0, self.side + 22, fill=FAINT)
        self.draw_legend(root, width, height - FOOTING + 22)
        ElementTree.indent(root, "")
        return bytes(ElementTree.tostring(root, encoding="utf-8")) + b"\n"
