"""The picture of a coordinate check. Matplotlib is optional, so this is imported on demand."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from optax_mup._tables import literal
from optax_mup._tools.coord.slopes import BY_DEPTH, Layer
from optax_mup._tools.picture import Picture

# Matplotlib's cycle has ten colours, of which the eighth is the grey of the layers that pass.
_NAMED = 7


def _draw_row(
    panels: Any, every: Mapping[str, Layer], wrong: Sequence[str], axis: str, sizes: Sequence[int]
) -> None:
    layers = {name: x for name, x in every.items() if name.endswith(BY_DEPTH) == (axis == "depth")}
    wrong = [name for name in wrong if name in layers]
    styles = {name: (f"C{i}", literal(name), 2) for i, name in enumerate(wrong[:_NAMED])}
    lines = {}
    for name, layer in layers.items():
        other = ("black", "later ones", 0.6) if name in wrong else ("C7", "layers that pass", 1)
        colour, label, weight = styles.get(name, other)
        curves = (layer.size[:, 0], layer.size[:, -1], layer.change[:, -1])
        for axes, values in zip(panels, curves, strict=True):
            if np.any(np.isfinite(values) & (values > 0)):
                (lines[label],) = axes.plot(sizes, values, ".-", color=colour, lw=weight)
    steps = next(iter(layers.values())).size.shape[1] - 1
    titles = ("Size before training", f"Size after step {steps}", f"Change after step {steps}")
    for axes, title in zip(panels, titles, strict=True):
        axes.set(title=title, xlabel=axis, xscale="log")
        if axes.lines:
            axes.set_yscale("log")
        axes.set_xticks(sizes, list(map(str, sizes)))
        axes.set_xticks([], minor=True)
    panels[0].set_ylabel("RMS")
    panels[-1].legend(lines.values(), lines, fontsize="small", loc=(1.02, 0))


def draw(
    layers: Mapping[str, Layer],
    wrong: Sequence[str],
    sweeps: Mapping[str, Sequence[int]],
    title: str,
) -> Figure:
    """A row for each sweep, by "width" or "depth". The layers that are `wrong` get colours."""
    figure = Picture(figsize=(13, 0.6 + 3.8 * len(sweeps)), layout="constrained")
    rows = figure.subplots(len(sweeps), 3, sharey="row", squeeze=False)
    for panels, (axis, sizes) in zip(rows, sweeps.items(), strict=True):
        _draw_row(panels, layers, wrong, axis, sizes)
    figure.suptitle(literal(textwrap.fill(title, 150)), fontsize="medium")
    return figure
