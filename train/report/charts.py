"""Pages with charts. They have no script and nothing to fetch."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from data.images.marks import MARK

WIDTH, HEIGHT = 380, 150  # of a chart's plotting area
MOST_POINTS = 400

Line = dict[str, Any]  # of the metrics


def _axis(low: float, high: float, pixels: int, least_spacing: float = 0) -> list[tuple[float, str]]:
    """Round values from `low` to `high`, as places and labels."""
    size = 10.0 ** math.floor(math.log10((high - low) / 5))
    spacing = max(least_spacing, next(size * factor for factor in (1, 2, 5, 10) if (high - low) / (size * factor) <= 5))
    values = np.arange(math.ceil(low / spacing), math.floor(high / spacing) + 1) * spacing
    return [((value - low) / (high - low) * pixels, f"{value:,.6g}") for value in values]


def chart(title: str, x_label: str, series: Mapping[str, np.ndarray], best: int | None = None) -> list[dict[str, Any]]:
    """One chart, or none without any point. Each series is an array of (x, y), and its place decides its colour."""
    if not (drawn := {name: each for name, each in series.items() if len(each)}):
        return []
    points = np.concatenate(list(drawn.values()))
    low, high = np.minimum(points.min(0), 0), np.maximum(points.max(0) * [1, 1.05], 0)
    high = np.where(high > low, high, low + 1)
    places = {name: (each - low) / (high - low) * [WIDTH, -HEIGHT] + [0, HEIGHT] for name, each in drawn.items()}
    found = {
        "title": title,
        "x_label": x_label,
        "x_ticks": _axis(low[0], high[0], WIDTH, 1),
        "y_ticks": _axis(low[1], high[1], HEIGHT),
        "series": [(name, list(series).index(name), each.round(1).tolist()) for name, each in places.items()],
        "has_legend": len(series) > 1,
        "best": best and round((best - low[0]) / (high[0] - low[0]) * WIDTH, 1),
    }
    return [found]


def curve(lines: Sequence[Line], name: str) -> np.ndarray:
    """A metric's points by step. A long run's points are averaged in groups."""
    points = np.array([(line["step"], line[name]) for line in lines if line.get(name) is not None])
    if len(points) <= MOST_POINTS:
        return points.astype(float)
    return np.array([group.mean(0) for group in np.array_split(points, MOST_POINTS)])


@functools.cache
def _template() -> jinja2.Template:
    return jinja2.Template(Path(__file__).with_name("page.html.jinja").read_text("utf-8"), autoescape=True)


def page(thumbnail: Callable[[str], str | None] = lambda digest: None, **values: Any) -> bytes:
    """A page of a `name`, `notes`, tables of `figures`, `charts`, tables of `answers` by title, and any `facts`.

    `thumbnail` gives a data URL for the digest of an image that a cell has.
    """
    text = _template().render(width=WIDTH, height=HEIGHT, pieces=MARK.split, thumbnail=thumbnail, **values)
    return text.encode(errors="replace")
