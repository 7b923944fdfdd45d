"""Draws charts as SVG with pygal. They hold no script, and load nothing."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import ceil, floor, log10
from pathlib import Path
from typing import Any

BLUE, RED, GREY = "#3b74b5", "#c2503c", "#bbbbbb"
_LINEAR_RANGE = 20
"""Values further apart than this factor get a logarithmic axis."""
_LINE = 22
"""The height that a line of text takes, in pixels."""


@dataclass(frozen=True)
class Dot:
    x: int
    y: float
    """Positive."""
    label: str
    colour: str
    link: str


@dataclass(frozen=True)
class Bar:
    label: str
    value: float
    target: float | None
    colour: str


def _keep_drawing(root: Any) -> Any:
    """Removes pygal's script with the data for it, and its comments, which hold the date."""
    for parent in [each for each in root.iter() if len(each)]:
        elements = (child for child in parent if isinstance(child.tag, str))
        parent[:] = [child for child in elements if child.tag not in ("script", "desc")]
    return root


def _make_chart(kind: str, colours: Sequence[str], in_page: bool = False, **options: Any) -> Any:
    """A chart `in_page` takes its size and the colour of its text from the page."""
    import pygal  # Most commands draw nothing.

    ink, paper = ("currentColor", "transparent") if in_page else ("#222222", "white")
    texts = "title", "legend", "label", "major_label", "value"
    style = pygal.style.Style(
        colors=colours,
        font_family="sans-serif",
        opacity="1",
        **dict.fromkeys(("foreground", "foreground_strong"), ink),
        **dict.fromkeys(("background", "plot_background"), paper),
        **dict.fromkeys(("guide_stroke_color", "major_guide_stroke_color"), "#88888855"),
        **{f"{text}_font_size": 12 for text in texts},
    )
    # Given only their names, pygal would prefer such files in the working directory.
    sheets = (Path(pygal.__file__).parent / "css" / name for name in ("style.css", "graph.css"))
    chart = getattr(pygal, kind)(
        style=style,
        css=[f"file://{sheet}" for sheet in sheets],
        js=[],
        margin=12,
        disable_xml_declaration=True,
        explicit_size=not in_page,
        legend_at_bottom=True,
        truncate_label=-1,
        truncate_legend=-1,
        **options,
    )
    chart.add_xml_filter(_keep_drawing)
    # It scopes the chart's styles. pygal's own is random, so equal runs would write other bytes.
    chart.uuid = hashlib.sha256(repr((kind, options.get("title"))).encode()).hexdigest()[:8]
    return chart


def draw_lines(lines: Mapping[str, Sequence[tuple[int, float]]], x_title: str) -> str:
    """One or two lines, by their names."""
    chart = _make_chart("XY", [BLUE, RED], width=640, height=360, x_title=x_title, max_scale=8)
    chart.value_formatter = "{:.4g}".format
    for name, points in lines.items():
        chart.add(name, list(points), show_dots=len(points) == 1)
    return chart.render(is_unicode=True)


def draw_dots(title: str, dots: Sequence[Dot], x_title: str, spell: Callable[[float], str]) -> str:
    """For use inside a page. Each dot has a tooltip and a link."""
    least, most = min(dot.y for dot in dots), max(dot.y for dot in dots)
    is_logarithmic = most > least * _LINEAR_RANGE
    chart = _make_chart(
        "Line",
        [BLUE],
        in_page=True,
        width=560,
        height=250,
        title=f"{title} (logarithmic)" if is_logarithmic else title,
        x_title=x_title,
        stroke=False,
        dots_size=3,
        show_legend=False,
        value_formatter=spell,
        logarithmic=is_logarithmic,
        include_x_axis=not is_logarithmic,
        max_scale=6,
    )
    if is_logarithmic:
        low, high = floor(log10(least)), ceil(log10(most))
        stride = ceil((high - low) / 6)
        chart.y_labels = [10.0**power for power in range(low, high + stride, stride)]
        chart.range = chart.y_labels[0], chart.y_labels[-1]
    values: list[Any] = [None] * (max(dot.x for dot in dots) + 1)
    for dot in dots:
        values[dot.x] = {
            "value": dot.y,
            "color": dot.colour,
            "tooltip": f"{dot.label}: {spell(dot.y)}",
            "xlink": {"href": dot.link, "tabindex": "-1"},
        }
    chart.add(title, values)
    return chart.render(is_unicode=True)


def draw_bars(bars: Sequence[Bar], x_title: str, spell: Callable[[float], str]) -> str:
    """From top to bottom, each with a grey one for its target."""
    bars = bars[::-1]
    has_targets = any(bar.target for bar in bars)
    chart = _make_chart(
        "HorizontalBar",
        [GREY],
        width=640,
        height=_LINE * (len(bars) * (1 + has_targets) + 4),
        x_title=x_title,
        show_legend=False,
        print_values=True,
        print_values_position="top",
        value_formatter=spell,
        range=(0, 1.2 * max(1, *(max(bar.value, bar.target or 0) for bar in bars))),
        max_scale=8,
    )
    chart.config.css.append("inline:.text-overlay .value { text-anchor: start; }")
    chart.x_labels = [bar.label for bar in bars]
    if has_targets:
        chart.add("target", [bar.target for bar in bars])
    chart.add("value", [{"value": bar.value, "color": bar.colour} for bar in bars])
    return chart.render(is_unicode=True)
