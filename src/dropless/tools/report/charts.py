"""The geometry of a line chart, with few enough points for any length of run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

WIDTH, HEIGHT = 380, 200
LEFT, RIGHT, TOP, BOTTOM = 50, 362, 10, 176
MOST_POINTS = 300


@dataclass(frozen=True)
class Series:
    run: int
    label: str
    steps: np.ndarray
    values: np.ndarray
    dashed: bool = False


@dataclass(frozen=True)
class Line:
    series: Series
    points: str  # of an SVG polyline through the means of groups of steps
    band: str  # of a polygon from their least to their greatest values, so that no spike is averaged away
    readout: list[tuple[float, int, str]]  # x, step and value, for the pointer


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def short(value: float) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e15:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.4g}"


def line_chart(title: str, series: Sequence[Series], last_step: int, *, from_zero: bool) -> Chart:
    """Values that are not drawn from zero, and span more than a factor of 30, get a logarithmic axis."""
    low, high = min(s.values.min() for s in series), max(s.values.max() for s in series)
    logarithmic = not from_zero and 0 < 30 * low < high
    if logarithmic:
        marks = [10.0**power for power in _ticks(math.log10(low), math.log10(high), least_spacing=1)]
    else:
        marks = _ticks(min(low, 0) if from_zero else low, high)
    scale = np.log10 if logarithmic else np.asarray

    def x(steps: np.ndarray) -> np.ndarray:
        return (LEFT + (RIGHT - LEFT) * steps / max(last_step, 1)).round(1)

    def y(values: np.ndarray) -> np.ndarray:
        return np.interp(scale(values), scale([marks[0], marks[-1]]), [BOTTOM, TOP]).round(1)

    lines = []
    for one in series:
        edges = np.linspace(0, len(one.steps), min(MOST_POINTS, len(one.steps)) + 1).round().astype(int)
        steps, means = (np.add.reduceat(column, edges[:-1]) / np.diff(edges) for column in (one.steps, one.values))
        least, most = (extreme.reduceat(one.values, edges[:-1]) for extreme in (np.minimum, np.maximum))
        across = x(steps)
        band = f"{_points(across, y(most))} {_points(across[::-1], y(least)[::-1])}" if (least < most).any() else ""
        readout = [(float(at), round(step), short(mean)) for at, step, mean in zip(across, steps, means, strict=True)]
        lines.append(Line(one, _points(across, y(means)), band, readout))
    x_marks = [mark for mark in _ticks(0, last_step, least_spacing=1) if mark <= last_step]
    return Chart(
        title + (" (log scale)" if logarithmic else ""),
        lines,
        list(zip(x(np.array(x_marks)).tolist(), map(short, x_marks), strict=True)),
        list(zip(y(np.array(marks)).tolist(), map(short, marks), strict=True)),
    )


def _points(x: np.ndarray, y: np.ndarray) -> str:
    pairs = [f"{a:g},{b:g}" for a, b in zip(x, y, strict=True)]
    return " ".join(pairs * 2 if len(pairs) == 1 else pairs)  # A line of no length is drawn as a dot.


def _ticks(low: float, high: float, least_spacing: float = 0) -> list[float]:
    """About five round numbers that enclose the range."""
    rough = max((high - low) / 5, abs(high) / 500, least_spacing, 1e-30 if high or low else 1)
    power = 10.0 ** math.floor(math.log10(rough))
    spacing = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * (1 - 1e-9))
    first = math.floor(low / spacing + 1e-9)
    return [spacing * number for number in range(first, max(math.ceil(high / spacing - 1e-9), first + 1) + 1)]
