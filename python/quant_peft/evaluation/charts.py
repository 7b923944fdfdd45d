"""Charts as SVG inside a page."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape

_WIDTH, _HEIGHT = 560, 210
_LEFT, _RIGHT, _TOP, _BOTTOM = 72, 12, 12, 26
_LINEAR_RANGE = 20
"""Values further apart than this factor get a logarithmic axis."""


@dataclass(frozen=True)
class Dot:
    place: int
    value: float
    """Positive."""
    label: str
    colour: str


def _list_ticks(least: float, most: float, is_logarithmic: bool) -> list[float]:
    """Round numbers, of which the first and the last enclose the values."""
    if is_logarithmic:
        low, high = math.floor(math.log10(least)), math.ceil(math.log10(most))
        step = math.ceil((high - low) / 6)
        return [10.0**power for power in range(low, high + step, step)]
    unit = 10.0 ** math.floor(math.log10(most / 5))
    spacing = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor * 5 >= most)
    return [spacing * index for index in range(math.ceil(most / spacing) + 1)]


def draw_dots(title: str, dots: Sequence[Dot], places: int, spell: Callable[[float], str]) -> str:
    """A figure with a dot for each layer, which links to its row."""
    least, most = min(dot.value for dot in dots), max(dot.value for dot in dots)
    is_logarithmic = most > least * _LINEAR_RANGE
    ticks = _list_ticks(least, most, is_logarithmic)
    warp: Callable[[float], float] = math.log10 if is_logarithmic else float

    def find_y(value: float) -> float:
        share = (warp(value) - warp(ticks[0])) / (warp(ticks[-1]) - warp(ticks[0]))
        return round(_HEIGHT - _BOTTOM - share * (_HEIGHT - _BOTTOM - _TOP), 1)

    parts = []
    for tick in ticks:
        y = find_y(tick)
        parts.append(f'<line x1="{_LEFT}" x2="{_WIDTH - _RIGHT}" y1="{y}" y2="{y}"/>')
        parts.append(f'<text class="tick" x="{_LEFT - 6}" y="{y + 4}">{escape(spell(tick))}</text>')
    middle = (_LEFT + _WIDTH - _RIGHT) / 2
    parts.append(f'<text x="{middle}" y="{_HEIGHT - 5}">layers, from first to last</text>')
    for dot in dots:
        x = _LEFT + (dot.place + 0.5) / places * (_WIDTH - _LEFT - _RIGHT)
        tip = f"<title>{escape(dot.label)}: {escape(spell(dot.value))}</title>"
        circle = f'<circle cx="{x:.1f}" cy="{find_y(dot.value)}" r="3" fill="{dot.colour}">'
        parts.append(f'<a href="#layer-{dot.place}" tabindex="-1">{circle}{tip}</circle></a>')
    caption = escape(title) + (" <small>logarithmic</small>" if is_logarithmic else "")
    opening = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">'
    return f"<figure><figcaption>{caption}</figcaption>{opening}{''.join(parts)}</svg></figure>"
