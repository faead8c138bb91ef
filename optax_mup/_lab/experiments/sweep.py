"""`optax-mup sweep`: loss against learning rate at several widths or depths."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from optax_mup._lab.commands import Sweep
from optax_mup._lab.errors import UserError
from optax_mup._lab.experiments.experiment import Experiment
from optax_mup._lab.experiments.plan import Variant
from optax_mup._tables import literal, table

_RATE_FACTORS = (0.25, 0.5, 1, 2, 4)


class Optimum(NamedTuple):
    learning_rate: float
    loss: float
    # Whether it is the vertex of a parabola. Otherwise it is just the best run.
    fitted: bool


class Curve(NamedTuple):
    variant: str
    axis: str
    size: int
    learning_rates: list[float]
    losses: list[float]
    optimum: Optimum


def fit_optimum(rates: Sequence[float], losses: Sequence[float]) -> Optimum:
    """The vertex of the parabola, in the log of the rate, through the best run and its neighbours.

    Loss rises far faster above the optimum than below it, so a fit to all the runs would be biased.
    """
    best = int(np.argmin(losses))
    near = slice(best - 1, best + 2)
    if not (0 < best < len(rates) - 1 and np.isfinite(losses[near]).all()):
        return Optimum(rates[best] if losses[best] < math.inf else math.nan, losses[best], False)
    parabola = np.polyfit(np.log(rates[near]), losses[near], 2)
    vertex = -parabola[1] / (2 * parabola[0])
    return Optimum(math.exp(vertex), float(np.polyval(parabola, vertex)), True)


def _grid(variant: Variant[Sweep]) -> tuple[str, list[int], list[float], list[int]]:
    config, grid = variant.config, variant.grid
    if grid.widths and grid.depths:
        raise UserError("a sweep varies `widths` or `depths`. Remove one.")
    rates = grid.learning_rates or [config.learning_rate * factor for factor in _RATE_FACTORS]
    widths = grid.widths or [config.width]
    axis, sizes = ("layers", grid.depths) if grid.depths else ("width", widths)
    return axis, sizes, rates, grid.seeds or [config.seed]


def _table(curves: Sequence[Curve]) -> str:
    """The table of one variant."""
    first, rows = curves[0], []
    for curve in curves:
        rate, _, fitted = curve.optimum
        losses = ["diverged" if loss == math.inf else f"{loss:.4f}" for loss in curve.losses]
        shift = rate / first.optimum.learning_rate
        best = "-" if math.isnan(rate) else f"{rate:.3g}{'' if fitted else '*'}"
        rows.append([str(curve.size), *losses, best, "-" if math.isnan(shift) else f"{shift:.2f}"])
    rates = [f"{rate:g}" for rate in first.learning_rates]
    header = [first.axis, *rates, "optimum", f"over {first.axis} {first.size}'s"]
    return f"{first.variant}: validation loss by learning rate\n{table(header, rows)}"


def _plot(axes: Axes, curves: Sequence[Curve]) -> None:
    first = curves[0]
    for curve, shade in zip(curves, np.linspace(0.8, 0, len(curves)), strict=True):
        colour, (rate, loss, fitted) = colormaps["viridis"](shade), curve.optimum
        label = f"{curve.axis} {curve.size}"
        axes.plot(curve.learning_rates, curve.losses, ".-", color=colour, label=label)
        axes.plot(rate, loss, "*", color=colour, markersize=14, mfc=colour if fitted else "none")
    axes.set(title=literal(first.variant), xlabel="learning rate", xscale="log")
    axes.set_xticks(first.learning_rates, [f"{rate:g}" for rate in first.learning_rates])
    axes.minorticks_off()
    axes.grid(alpha=0.25)
    axes.legend(fontsize="small")


def _figure(groups: Sequence[Sequence[Curve]]) -> Figure:
    figure = Figure(figsize=(1 + 3.6 * len(groups), 4), layout="constrained")
    panels = figure.subplots(1, len(groups), sharey=True, squeeze=False)[0]
    for axes, curves in zip(panels, groups, strict=True):
        _plot(axes, curves)
    panels[0].set_ylabel("validation loss (a star marks the optimum)")
    return figure


def sweep(variants: Sequence[Variant[Sweep]], out: Path) -> None:
    experiment, grids = Experiment(out), [_grid(variant) for variant in variants]

    def point(axis: str, size: float, rate: float, seed: float) -> dict[str, Any]:
        return {axis: size, "learning_rate": rate, "seed": seed}

    runs = [
        (variant, point(axis, *values))
        for variant, (axis, *grid) in zip(variants, grids, strict=True)
        for values in itertools.product(*grid)
    ]
    for variant, changes in runs:
        experiment.check(variant, **changes)
    groups = []
    with experiment.running(Sweep.name, len(runs)):
        for variant, (axis, sizes, rates, seeds) in zip(variants, grids, strict=True):
            groups.append([])
            for size in sizes:
                each = [
                    [experiment.run(variant, **point(axis, size, rate, s)).loss for s in seeds]
                    for rate in rates
                ]
                losses = np.mean(each, axis=1).tolist()
                optimum = fit_optimum(rates, losses)
                groups[-1].append(Curve(variant.name, axis, size, rates, losses, optimum))
    curves = [curve for group in groups for curve in group]
    text = "\n\n".join(map(_table, groups))
    if not all(curve.optimum.fitted for curve in curves):
        text += "\n\n* Not fitted: the best run is at an edge, or beside a diverged one. Add rates."
    results = [curve._asdict() | {"optimum": curve.optimum._asdict()} for curve in curves]
    experiment.publish(text, results, _figure(groups))
