"""Draws the ratios to the peers as bars, for docs/speed.svg."""

import math
from xml.sax.saxutils import escape

LEFT, WIDTH, ROW, TOP = 440, 420, 18, 44
TICKS = (0.5, 1, 2, 4, 8, 16, 32, 64)


def position(ratio: float) -> float:
    return LEFT + WIDTH * math.log2(ratio / TICKS[0]) / math.log2(TICKS[-1] / TICKS[0])


def draw(bars: list[tuple[str, float]]) -> str:
    """A bar begins at 1, so a loss points left."""
    bottom = TOP + ROW * len(bars)
    size = f'width="{LEFT + WIDTH + 50}" height="{bottom + 24}"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">',
        f'<rect {size} fill="white"/>',
        '<text x="12" y="24" font-size="14" font-weight="bold">Speed over the fastest peer (log scale)</text>',
    ]
    for tick in TICKS:
        parts.append(f'<path d="M{position(tick):.0f} {TOP - 4}V{bottom}" stroke="#{"444" if tick == 1 else "ddd"}"/>')
        parts.append(f'<text x="{position(tick):.0f}" y="{bottom + 16}" text-anchor="middle">{tick}</text>')
    for row, (label, ratio) in enumerate(bars):
        start, end = sorted((position(1), position(ratio)))
        y = TOP + ROW * row
        parts.append(f'<text x="12" y="{y + 12}">{escape(label)}</text>')
        colour = "#3572a5" if ratio >= 1 else "#c0392b"
        parts.append(f'<rect x="{start:.0f}" y="{y + 1}" width="{end - start:.0f}" height="14" fill="{colour}"/>')
        parts.append(f'<text x="{end + 5:.0f}" y="{y + 12}">{ratio:.2f}</text>')
    return "\n".join([*parts, "</svg>\n"])
