"""The picture of a coordinate check. Matplotlib is optional, so this is imported on demand."""

import io
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.figure import Figure

from optax_mup._tables import literal

if TYPE_CHECKING:
    from optax_mup._tools.coord.report import CoordCheck

# Matplotlib's cycle has ten colours, of which the eighth is the grey of the layers that pass.
_NAMED = 7


class _Picture(Figure):
    """A notebook shows a plain figure only once pyplot has been used."""

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()


def draw(check: "CoordCheck") -> Figure:
    figure = _Picture(figsize=(13, 4.4), layout="constrained")
    panels, named = figure.subplots(1, 3, sharey=True), list(check.offenders)[:_NAMED]
    styles = {name: (f"C{i}", literal(name), 2) for i, name in enumerate(named)}
    lines = {}
    for name, layer in check.items():
        fails = name in check.offenders
        other = ("black", "later layers that fail", 0.6) if fails else ("C7", "layers that pass", 1)
        colour, label, weight = styles.get(name, other)
        curves = (layer.size[:, 0], layer.size[:, -1], layer.change[:, -1])
        for axes, values in zip(panels, curves, strict=True):
            if np.any(np.isfinite(values) & (values > 0)):
                (lines[label],) = axes.plot(check.widths, values, ".-", color=colour, lw=weight)
    steps = next(iter(check.values())).size.shape[1] - 1
    titles = ("Size before training", f"Size after step {steps}", f"Change after step {steps}")
    for axes, title in zip(panels, titles, strict=True):
        axes.set(title=title, xlabel="width", xscale="log")
        if axes.lines:
            axes.set_yscale("log")
        axes.set_xticks(check.widths, [str(width) for width in check.widths])
        axes.set_xticks([], minor=True)
    panels[0].set_ylabel("RMS")
    panels[-1].legend(lines.values(), lines, fontsize="small", loc=(1.02, 0))
    figure.suptitle(literal(check.verdict))
    return figure
