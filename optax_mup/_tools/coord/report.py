"""From measurements at several widths to slopes and a verdict."""

import math
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from optax_mup._tables import Rows, table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# By layer, its "size" and its "change" before training and after each step.
Measures = dict[str, dict[str, list[float]]]
_LOGITS_START = -0.5


class Layer(NamedTuple):
    # By width, and by step from 0.
    size: np.ndarray
    change: np.ndarray
    # By step. NaN where a value is 0 or not finite.
    size_slope: np.ndarray
    change_slope: np.ndarray


def _slopes(widths: tuple[int, ...], values: np.ndarray) -> np.ndarray:
    x = np.log(widths) - np.mean(np.log(widths))
    return x @ np.log(np.where((values > 0) & (values < math.inf), values, math.nan)) / (x @ x)


def _still_small(layer: Layer, tolerance: float) -> bool:
    """Whether these are logits whose change still fades, but no faster than their start.

    Their random part is `width^-0.5` of what they learn in the end, and dominates until then.
    """
    start, change = layer.size_slope[0], layer.change_slope[-1]
    return abs(start - _LOGITS_START) <= tolerance and start - tolerance <= change < -tolerance


def _fault(layer: Layer, tolerance: float) -> str | None:
    if not np.isfinite(layer.size).all():
        return "its output is not finite"
    start, end, change = layer.size_slope[0], layer.size_slope[-1], layer.change_slope[-1]
    if start > tolerance:
        return f"its size before training grows as width^{start:+.2f}"
    if abs(change) > tolerance and not _still_small(layer, tolerance):
        return f"its change {'grows' if change > 0 else 'fades'} as width^{change:+.2f}"
    if end > tolerance:
        return f"its size grows as width^{end:+.2f}"
    # A layer that changes at no width is frozen, or has no parameters before it.
    if math.isnan(change) and layer.change[:, -1].any():
        return "it changes at some widths and not at others"
    return None


class CoordCheck(Rows[Layer]):
    """`Layer`s by name, in the order in which they are computed. It prints as a table."""

    def __init__(self, measured: Mapping[int, Measures], tolerance: float) -> None:
        self.widths, self._rows = tuple(measured), {}
        first = measured[self.widths[0]]
        for width, measures in measured.items():
            if odd := measures.keys() ^ first.keys():
                raise ValueError(
                    f"The layer {min(odd)!r} is at only one of the widths {self.widths[0]} and "
                    f"{width}. Make `build` change nothing but the width."
                )
        for name in first:
            size, change = (
                np.array([measures[name][kind] for measures in measured.values()], float)
                for kind in ("size", "change")
            )
            slopes = (_slopes(self.widths, values) for values in (size, change))
            self._rows[name] = Layer(size, change, *slopes)
        faults = {name: _fault(layer, tolerance) for name, layer in self.items()}
        # What is wrong with each layer that fails.
        self.offenders = {name: fault for name, fault in faults.items() if fault}
        self._tolerance = tolerance

    @property
    def passed(self) -> bool:
        return not self.offenders and any(layer.change.any() for layer in self.values())

    @property
    def verdict(self) -> str:
        span = f"from width {self.widths[0]} to {self.widths[-1]}"
        if self.passed:
            small = [name for name, layer in self.items() if _still_small(layer, self._tolerance)]
            if not small:
                return f"Passed: every layer's slopes are within {self._tolerance:g}, {span}."
            return (
                f"Passed {span}. The change of {small[0]} still fades as "
                f"width^{self[small[0]].change_slope[-1]:+.2f}, which is right only for logits."
            )
        if not self.offenders:
            return "Failed: no layer changed. Check the learning rate and its warm-up."
        # A fault spreads to the layers after it, so the first is where to look.
        name, fault = next(iter(self.offenders.items()))
        count = f"{len(self.offenders)} of {len(self)} layers"
        return f"Failed in {count}, {span}. The first is {name}: {fault}."

    def __repr__(self) -> str:
        def row(name: str, layer: Layer) -> list[str]:
            slopes = (layer.size_slope[0], layer.size_slope[-1], layer.change_slope[-1])
            start, end, change = ("-" if math.isnan(x) else f"{x:+.2f}" for x in slopes)
            size, moved = (f"{x[0, -1]:.3g} to {x[-1, -1]:.3g}" for x in (layer.size, layer.change))
            return [name, start, size, end, moved, change, "FAILS" * (name in self.offenders)]

        header = ("layer", "slope at start", "size", "slope", "change", "slope", "")
        return f"{table(header, [row(*item) for item in self.items()])}\n{self.verdict}"

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """A Matplotlib figure of the sizes and changes, which is also saved if `path` is given."""
        from optax_mup._tools.coord.plot import draw

        figure = draw(self)
        if path is not None:
            figure.savefig(path, dpi=110)
        return figure
