"""`optax-mup compare`: several configs over several seeds, each at its best learning rate."""

import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from optax_mup._lab.commands import Compare
from optax_mup._lab.experiments.experiment import Experiment, Result
from optax_mup._lab.experiments.plan import Variant
from optax_mup._lab.train.folder import Record
from optax_mup._lab.train.plots import is_hidden
from optax_mup._tables import literal, table

_SEEDS = 3
# The key in `results.json`, and the column's heading and format.
_COLUMNS = {
    "validation_loss": ("loss", "{:.4f}"),
    "step_milliseconds": ("ms a step", "{:.0f}"),
    "peak_ratio": ("peak norm/bound", "{:.3f}"),
    "final_ratio": ("final norm/bound", "{:.3f}"),
    "activation_rms": ("activation RMS", "{:.3g}"),
    "largest_activation": ("largest", "{:.3g}"),
    "outlier_ratio": ("largest/RMS", "{:.1f}"),
    "expert_overload": ("expert overload", "{:.2f}"),
}


class Entry(NamedTuple):
    name: str
    learning_rate: float
    # The first seed's loss at each rate that was tried.
    tuning: dict[float, float]
    by_seed: dict[int, Result]

    @property
    def finished(self) -> list[list[Record]]:
        return [result.records for result in self.by_seed.values() if result.loss < math.inf]

    def values(self, key: str) -> list[float]:
        return [found[key] for found in map(_measures, self.finished) if key in found]


def _hidden_ratio(record: Record) -> float:
    return max(n["norm"] / n["bound"] for path, n in record["norms"].items() if is_hidden(path))


def _measures(records: Sequence[Record]) -> dict[str, float]:
    last = records[-1]
    return {key: last[key] for key in _COLUMNS if key in last} | {
        # The median leaves out the step that compiles.
        "step_milliseconds": 1000 * float(np.median([r["step_seconds"] for r in records])),
        "peak_ratio": max(map(_hidden_ratio, records)),
        "final_ratio": _hidden_ratio(last),
    }


def _table(entries: Sequence[Entry]) -> str:
    keys = [key for key in _COLUMNS if any(entry.values(key) for entry in entries)]

    def cell(entry: Entry, key: str) -> str:
        values, style = entry.values(key), _COLUMNS[key][1]
        if not values:
            return "-"
        mean = style.format(np.max(values) if key == "peak_ratio" else np.mean(values))
        spread = key in ("validation_loss", "expert_overload") and len(values) > 1
        return f"{mean} ± {style.format(np.std(values, ddof=1))}" if spread else mean

    def at_edge(entry: Entry) -> bool:
        return len(entry.tuning) > 1 and entry.learning_rate in (
            min(entry.tuning),
            max(entry.tuning),
        )

    rows = [
        [
            entry.name,
            f"{entry.learning_rate:g}{'*' if at_edge(entry) else ''}",
            f"{len(entry.finished)} of {len(entry.by_seed)}",
            *(cell(entry, key) for key in keys),
        ]
        for entry in entries
    ]
    text = table(["variant", "rate", "finished", *(_COLUMNS[key][0] for key in keys)], rows)
    text += "\n\nMeans over the seeds that finished, ± one standard deviation. Norms are of the "
    text += "hidden matrices."
    edge = "\n* The best rate is at an edge of those tried. Add rates."
    return text + (edge if any(map(at_edge, entries)) else "")


def _colour(index: int) -> str:
    return f"C{index}"


def _dots(axes: Axes, entries: Sequence[Entry], key: str, title: str) -> None:
    for i, entry in enumerate(entries):
        values = entry.values(key)
        axes.plot(values, [i] * len(values), "o", color=_colour(i), alpha=0.7)
    axes.set_yticks(range(len(entries)), [literal(entry.name) for entry in entries])
    axes.set(title=title, xlabel="one dot for each seed", ylim=(len(entries) - 0.5, -0.5))
    axes.locator_params("x", nbins=5)
    axes.grid(alpha=0.25)


def _lines(axes: Axes, entries: Sequence[Entry], read: Callable[[Record], Any], title: str) -> None:
    """Plots each entry's first seed. Seeds are not averaged, as they may log different steps."""
    for i, entry in enumerate(entries):
        records = next(iter(entry.by_seed.values())).records
        steps, style = [r["step"] for r in records], ("-", "--", "-.")[i % 3]
        label = literal(entry.name)
        axes.plot(steps, list(map(read, records)), style, color=_colour(i), label=label)
    axes.set(title=title, xlabel="step, of the first seed")
    axes.grid(alpha=0.25)


def _figure(entries: Sequence[Entry]) -> Figure:
    figure = Figure(figsize=(12, 5.5 + 0.25 * len(entries)), layout="constrained")
    top, bottom = figure.subfigures(2, 1, squeeze=False)[:, 0]
    dotted = {
        "validation_loss": "Validation loss",
        "activation_rms": "Activation RMS",
        "largest_activation": "Largest activation",
        "expert_overload": "Expert overload",
    }
    if not any(entry.values("expert_overload") for entry in entries):
        del dotted["expert_overload"]
    panels = top.subplots(1, len(dotted), sharey=True)
    for axes, (key, title) in zip(panels, dotted.items(), strict=True):
        _dots(axes, entries, key, title)
    loss, norm = bottom.subplots(1, 2)
    _lines(loss, entries, lambda record: record["loss"], "Training loss")
    _lines(norm, entries, _hidden_ratio, "Largest norm over its bound, of the hidden matrices")
    norm.axhline(1, color="black", linewidth=6, alpha=0.15, zorder=0)
    norm.set_ylim(bottom=0)
    norm.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1.02, 1))
    return figure


def _grid(variant: Variant[Compare]) -> tuple[list[float], list[int]]:
    config, grid = variant.config, variant.grid
    seeds = [config.seed] if "seed" in config.model_fields_set else list(range(_SEEDS))
    return grid.learning_rates or [config.learning_rate], grid.seeds or seeds


def _entry(experiment: Experiment, variant: Variant[Compare]) -> Entry:
    rates, (first, *others) = _grid(variant)
    tried = {rate: experiment.run(variant, learning_rate=rate, seed=first) for rate in rates}
    best = min(rates, key=lambda rate: tried[rate].loss)
    by_seed = {seed: experiment.run(variant, learning_rate=best, seed=seed) for seed in others}
    tuning = {rate: result.loss for rate, result in tried.items()}
    return Entry(variant.name, best, tuning, {first: tried[best]} | by_seed)


def compare(variants: Sequence[Variant[Compare]], out: Path) -> None:
    experiment = Experiment(out)
    for variant in variants:
        for rate, seed in itertools.product(*_grid(variant)):
            experiment.check(variant, learning_rate=rate, seed=seed)
    with experiment.running(
        Compare.name, sum(len(rates + seeds) - 1 for rates, seeds in map(_grid, variants))
    ):
        entries = [_entry(experiment, variant) for variant in variants]
    results = [
        {
            "variant": entry.name,
            "learning_rate": entry.learning_rate,
            "tuning": [{"learning_rate": r, "validation_loss": x} for r, x in entry.tuning.items()],
            "runs": [
                {"seed": seed} | (_measures(result.records) if result.loss < math.inf else {})
                for seed, result in entry.by_seed.items()
            ],
        }
        for entry in entries
    ]
    experiment.publish(_table(entries), results, _figure(entries))
