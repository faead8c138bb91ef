"""How many steps the recipe needs to reach the loss of a tuned `optax.contrib.muon`."""

import functools
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from benchmarks.steps import search
from benchmarks.steps.baselines import nanogpt_adamw, optax_muon
from benchmarks.steps.runs import RESULTS, final_loss, recipe
from benchmarks.steps.tasks import Task

SEEDS = (0, 1, 2)
# The recipe's runs, as shares of the baseline's steps. Each has a whole schedule of its own.
SHARES = (0.4, 0.55, 0.7, 0.85, 1.0, 1.15, 1.3)
START = {"rate": 0.01, "adam_rate": 0.01, "decay": 0.1, "adam_decay": 0.01, "clip": 1.0}
START |= {"forget": 0.1, "forget_b1": 0.1, "forget_b2": 0.01, "warmup": 0.025, "cooldown": 1.0}
ORDER = ("rate", "adam_rate", "decay", "forget", "cooldown", "forget_b1")
AGAIN = (*ORDER, "warmup", "forget_b2", "rate", "adam_rate")


class Race(NamedTuple):
    task: Task
    # Where the baseline's search starts, and the settings that it tries in turn.
    start: dict[str, float]
    order: tuple[str, ...]
    # The first of `SHARES` to try.
    share: float


RACES = {
    "nanogpt": Race(Task("shakespeare", 128, 4, 12, 2000), START, ORDER, 0.85),
    "python": Race(
        Task("python", 64, 2, 96, 400),
        START | {"rate": 0.04, "adam_rate": 0.04, "decay": 0.05},
        AGAIN,
        0.85,
    ),
    "fashion": Race(Task("fashion", 32, 2, 96, 400), START | {"rate": 0.02}, AGAIN, 0.85),
    "llama": Race(
        Task("words", 64, 2, 32, 400), START | {"rate": 0.02, "adam_rate": 0.02}, AGAIN, 1.0
    ),
    # It was added once the recipe's defaults were fixed.
    "flax": Race(Task("headers", 96, 3, 16, 600), START | {"rate": 0.02}, AGAIN, 0.85),
}


def tuned(race: Race) -> tuple[dict[str, float], int]:
    return search.tune(functools.partial(final_loss, race.task, optax_muon), race.start, race.order)


def _by_seed(task: Task, method: Any, **settings: float) -> np.ndarray:
    return np.array([final_loss(task, method, seed, **settings) for seed in SEEDS])


def _bracket(race: Race, target: float) -> dict[int, np.ndarray]:
    """The recipe's losses by steps, at shorter or longer runs until their mean crosses `target`."""
    index, losses = SHARES.index(race.share), {}
    while 0 <= index < len(SHARES):
        if (steps := round(SHARES[index] * race.task.steps)) in losses:
            break
        losses[steps] = _by_seed(race.task._replace(steps=steps), recipe)
        index += -1 if losses[steps].mean() <= target else 1
    return dict(sorted(losses.items()))


def _steps_to(target: float, steps: list[int], losses: list[float]) -> float:
    """On the line, in log steps, through the two runs that are nearest in loss."""
    near = np.argsort(np.abs(np.subtract(losses, target)))[:2]
    line = np.polyfit(np.take(losses, near), np.log(np.take(steps, near)), 1)
    return float(np.exp(np.polyval(line, target)))


def _shown(losses: np.ndarray) -> str:
    return f"{losses.mean():.4f} ± {losses.std(ddof=1):.4f} {losses.round(4)}"


def _report(race: Race, theirs: np.ndarray, ours: dict[int, np.ndarray], axes: Any) -> None:
    print(*(f"  {n} steps: {_shown(x)}" for n, x in ours.items()), sep="\n")
    steps, table = list(ours), np.array(list(ours.values()))
    needed = _steps_to(theirs.mean(), steps, table.mean(1).tolist())
    each = [_steps_to(x, steps, own.tolist()) for x, own in zip(theirs, table.T, strict=True)]
    fewer = [f"{1 - n / race.task.steps:.0%}" for n in (needed, *each)]
    print(f"It needs {needed:.0f} steps: {fewer[0]} fewer. By seed: {', '.join(fewer[1:])}")
    axes.plot(steps, table.mean(1), color="C0", label="mup.recipe, untuned")
    axes.plot(steps, table, ".", color="C0")
    place = {"xytext": (0, 6), "textcoords": "offset points", "color": "C0"}
    axes.annotate(f"−{fewer[0]}", (needed, theirs.mean()), **place)


def main(names: list[str]) -> None:
    names = names or list(RACES)
    figure = Figure(figsize=(3.6 * len(names), 3.4), layout="constrained")
    for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
        task = (race := RACES[name]).task
        print(f"\n{name}: {task}")
        if name == "nanogpt":
            print(f"AdamW, with nanoGPT's settings: {final_loss(task, nanogpt_adamw):.4f}")
        best, runs = tuned(race)
        theirs = _by_seed(task, optax_muon, **best)
        print(f"Optax's Muon, after {runs} runs: {best}\n  {task.steps} steps: {_shown(theirs)}")
        axes.axhline(theirs.mean(), color="C1", linestyle="--", label="optax.contrib.muon, tuned")
        axes.plot([task.steps] * len(SEEDS), theirs, ".", color="C1")
        axes.set(title=name, xlabel="steps of the whole run")
        print("The recipe, untuned:")
        _report(race, theirs, _bracket(race, theirs.mean()), axes)
    figure.axes[0].set_ylabel("held-out loss")
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    named = [line for label, line in lines.items() if not str(label).startswith("_")]
    figure.legend(handles=named, loc="outside lower center", ncols=2)
    figure.savefig(RESULTS.with_suffix(".png"), dpi=100)
