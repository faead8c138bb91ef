"""`optax-mup sweep`: the library's sweep, on the trainer's runs."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

import optax_mup as mup
from optax_mup._lab.commands import Sweep
from optax_mup._lab.errors import UserError
from optax_mup._lab.experiments.experiment import Experiment
from optax_mup._lab.experiments.plan import Variant
from optax_mup._tables import literal

_RATE_FACTORS = (0.25, 0.5, 1, 2, 4)


class _Grid(NamedTuple):
    variant: Variant[Sweep]
    # The key of the config that `sizes` are values of.
    axis: str
    sizes: list[int]
    rates: list[float]
    seeds: list[int]

    def changes(self, size: int, rate: float, seed: int) -> dict[str, Any]:
        return {self.axis: size, "learning_rate": rate, "seed": seed}


def _grid(variant: Variant[Sweep]) -> _Grid:
    config, grid = variant.config, variant.grid
    if grid.widths and grid.depths:
        raise UserError("a sweep varies `widths` or `depths`. Remove one.")
    rates = grid.learning_rates or [config.learning_rate * factor for factor in _RATE_FACTORS]
    widths = grid.widths or [config.width]
    axis, sizes = ("layers", grid.depths) if grid.depths else ("width", widths)
    return _Grid(variant, axis, sizes, rates, grid.seeds or [config.seed])


def _run(experiment: Experiment, grid: _Grid) -> Any:
    def train(*size: int, learning_rate: float, seed: int) -> float:
        changes = grid.changes(size[-1], learning_rate, grid.seeds[seed])
        return experiment.run(grid.variant, **changes).loss

    given = grid.variant.grid
    return mup.sweep(
        train=train,
        widths=given.widths or [grid.variant.config.width],
        depths=given.depths,
        learning_rates=grid.rates,
        seeds=len(grid.seeds),
        progress=False,
    )


def _curves(grid: _Grid, result: Any) -> Iterator[dict[str, Any]]:
    """The entries of `results.json`."""
    shared = {"variant": grid.variant.name, "axis": grid.axis, "learning_rates": grid.rates}
    for size, key in zip(grid.sizes, result.losses, strict=True):
        found = {"losses": result.losses[key], "optimum": result.optima[key]._asdict()}
        yield shared | {"size": size} | found


def sweep(variants: Sequence[Variant[Sweep]], out: Path) -> None:
    experiment, grids = Experiment(out), list(map(_grid, variants))
    runs = [(x, point) for x in grids for point in itertools.product(x.sizes, x.rates, x.seeds)]
    for grid, point in runs:
        experiment.check(grid.variant, **grid.changes(*point))
    with experiment.running(Sweep.name, len(runs)):
        results = [_run(experiment, grid) for grid in grids]
    figure = Figure(figsize=(1 + 3.6 * len(grids), 4), layout="constrained")
    panels = figure.subplots(1, len(grids), sharey=True, squeeze=False)[0]
    tables, curves = [], []
    for grid, result, axes in zip(grids, results, panels, strict=True):
        result.plot(axes=axes)
        axes.set(title=literal(grid.variant.name), ylabel="validation loss")
        axes.label_outer()
        tables.append(f"{grid.variant.name}: {result}")
        curves += _curves(grid, result)
    experiment.publish("\n\n".join(tables), curves, figure)
