"""Draws the ratios of a suite as bars."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from timing import Row

LABEL_WIDTH, BAR_WIDTH, VALUE_WIDTH, PITCH = 160, 420, 60, 24
BLUE, RED, INK = "#3b74b5", "#c2503c", "#222"


def write_chart(rows: Sequence[Row], path: Path) -> None:
    """The rows must have one peer."""
    width, bottom = LABEL_WIDTH + BAR_WIDTH + VALUE_WIDTH, PITCH * (len(rows) + 0.5)
    chart = Element("svg", xmlns="http://www.w3.org/2000/svg", style="font: 13px sans-serif")
    chart.attrib.update(width=str(width), height=f"{bottom + 1.5 * PITCH:.0f}")

    def add(tag: str, text: str | None = None, **attributes: float | str) -> None:
        values = {k: v if isinstance(v, str) else f"{v:.1f}" for k, v in attributes.items()}
        SubElement(chart, tag, values).text = text

    scale = BAR_WIDTH / max(1, *(max(row.ratio, row.target or 0) for row in rows))
    add("rect", width="100%", height="100%", fill="white")
    for number, row in enumerate(rows):
        top, length = PITCH * (number + 0.5), row.ratio * scale
        colour = RED if row.ratio < (row.target or 1) else BLUE
        add("text", row.case, x=8, y=top + 14, fill=INK)
        add("rect", x=LABEL_WIDTH, y=top, width=length, height=18, fill=colour)
        add("text", f"{row.ratio:.2f}\N{MULTIPLICATION SIGN}", x=width - 50, y=top + 14, fill=INK)
        if row.target:
            add("circle", cx=LABEL_WIDTH + row.target * scale, cy=top + 9, r=3, fill=INK)
    add("rect", x=LABEL_WIDTH + scale, y=4, width=1, height=bottom, fill=INK)
    legend = f"The line is {rows[0].peer_name}, and a dot is the target. Longer is better."
    add("text", legend, x=8, y=bottom + PITCH, fill=INK)
    indent(chart)
    ElementTree(chart).write(path, encoding="utf-8")
