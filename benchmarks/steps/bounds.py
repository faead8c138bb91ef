"""What the bound and the ceiling buy: at a wrong rate, after bad batches, and in 8 bits."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

from benchmarks.steps import gpt, search
from benchmarks.steps.baselines import optax_adamw, optax_muon
from benchmarks.steps.race import START
from benchmarks.steps.runs import RESULTS, Method, Setup, recipe, remembered, train
from benchmarks.steps.tasks import CONTEXT, Batch, Task, problem
from optax_mup._recipe import defaults
from optax_mup._tables import table

# The long run's data do not repeat.
TASKS = {"short": Task("shakespeare", 64, 2, 48, 400), "long": Task("library", 32, 2, 8, 20_000)}
FACTORS = (0.125, 0.5, 1, 2, 8)
# The long run's steps whose batches are bad, and how often the loss is looked at after them.
BURST, _EVERY = range(10_000, 10_100), 10
# A run has recovered once its loss is this near to what it was before the burst.
_RECOVERED = 0.05


class Outcome(NamedTuple):
    loss: float
    in_8_bits: float
    largest_logit: float
    # The loss before the burst, and then from its end on. Empty in a run with none.
    around_burst: list[float]


def _in_8_bits(x: Any) -> Any:
    """Rounded to 255 levels, with one scale for a whole matrix or table."""
    level = jnp.abs(x).max() / 127
    return jnp.round(x / level) * level if x.ndim > 1 else x


def _spoiled(step: int, batch: Batch) -> Batch:
    """Each sequence is one byte again and again, as in a scraped page's padding."""
    same = np.broadcast_to(batch[0][:, :1], batch[0].shape)
    return (same, same) if step in BURST else batch


def outcome(name: str, method: Method, burst: bool = False, **settings: Any) -> Outcome:
    task, logits, seen = TASKS[name], [], {}
    made = problem(task._replace(steps=0))
    loss, largest = jax.jit(made.loss), jax.jit(gpt.largest_logits)
    looks = [BURST.start - 1, *range(BURST.stop - 1, BURST.stop + 2000, _EVERY)] if burst else []

    def watch(step: int, params: Any) -> None:
        if step % (task.steps // 100) == 0:
            logits.append(float(largest(params, made.held_out[0][0]).max()))
        if step in looks:
            seen[step] = float(np.mean([loss(params, batch) for batch in made.held_out[::12]]))
        if step == task.steps - 1:
            rounded = jax.tree.map(_in_8_bits, params)
            seen["8 bits"] = float(np.mean([loss(rounded, batch) for batch in made.held_out]))

    def run() -> Outcome:
        final = train(task, method, 0, settings, watch, _spoiled if burst else lambda _, x: x)
        return Outcome(final, seen["8 bits"], max(logits), [seen[i] for i in looks])

    key = f"{name} {method.__name__} {sorted(settings.items())} {burst}"
    return Outcome(*remembered(key, run))


def muon(steps: int, layout_with: Any, *, rate: float, adam_share: float, decay: float) -> Setup:
    """Adam's rate is a share of Muon's, so that one factor moves both."""
    given = {"rate": rate, "adam_rate": adam_share * rate, "decay": decay}
    return optax_muon(steps, layout_with, **START | given)


# Where each baseline's search starts. It tries the settings in this order.
STARTS: dict[tuple[str, Callable[..., Setup]], dict[str, float]] = {
    ("short", muon): {"rate": 0.04, "decay": 0.1, "adam_share": 1.0},
    ("short", optax_adamw): {"rate": 0.016, "decay": 0.1},
    ("long", muon): {"rate": 0.008, "decay": 0.025, "adam_share": 1.0},
    ("long", optax_adamw): {"rate": 0.008, "decay": 0.05},
}


@functools.cache
def tuned(name: str, method: Method) -> dict[str, float]:
    start = STARTS[name, method]
    order = [*start, "rate", "decay"] if name == "short" else list(start)
    best, runs = search.tune(lambda **x: outcome(name, method, **x).loss, start, order)
    print(f"{name}, {method.__name__}, after {runs} runs: {best}")
    return best


def theirs(method: Method, name: str, factor: float = 1, burst: bool = False) -> Outcome:
    best = tuned(name, method)
    return outcome(name, method, burst, **best | {"rate": factor * best["rate"]})


def ours(
    name: str, factor: float = 1, burst: bool = False, decay: float = 1, **given: Any
) -> Outcome:
    """With the default rate times `factor`, and the default decay times `decay`."""
    own = defaults(TASKS[name].steps, TASKS[name].batch * CONTEXT)
    rate, decay = factor * own["learning_rate"], decay * own["weight_decay"]
    return outcome(name, recipe, burst, learning_rate=rate, weight_decay=decay, **given)


METHODS: dict[str, Callable[..., Outcome]] = {
    "mup.recipe": ours,
    "optax.contrib.muon": functools.partial(theirs, muon),
    "optax.adamw": functools.partial(theirs, optax_adamw),
}
CHANGES: dict[str, dict[str, Any]] = {
    "No ceiling, rate x 8": {"max_logit": None, "factor": 8},
    "No ceiling and no bound": {"max_logit": None, "radius": 1000},
    "No ceiling and no bound, rate x 8": {"max_logit": None, "radius": 1000, "factor": 8},
    "Radius 2": {"radius": 2},
    "A third of the decay": {"decay": 1 / 3},
    "Three times the decay": {"decay": 3},
    "No ceiling": {"max_logit": None},
}


def _row(label: str, found: Outcome) -> list[str]:
    loss, in_8_bits, logit, _ = found
    return [label, f"{loss:.3f}", f"{in_8_bits - loss:+.3f}", f"{logit:.0f}"]


def _burst(label: str) -> list[str]:
    found = METHODS[label]("long", burst=True)
    before, *after = found.around_burst
    steps = next((_EVERY * i for i, x in enumerate(after) if x < before + _RECOVERED), "never")
    lost = found.loss - METHODS[label]("long").loss
    return [label, f"{before:.2f}", f"{after[0]:.2f}", str(steps), f"{lost:+.3f}"]


def compare(name: str, axes: Any) -> None:
    rows = []
    for label, run in METHODS.items():
        each = [run(name, factor) for factor in FACTORS]
        rows += [_row(f"{label}, rate x {x:g}", own) for x, own in zip(FACTORS, each, strict=True)]
        axes.plot(FACTORS, [own.loss for own in each], "o-", label=label)
    rows += [_row(label, ours(name, **change)) for label, change in CHANGES.items()]
    print(table([f"{name} run", "loss", "in 8 bits", "largest logit"], rows), end="\n\n")
    axes.set(xscale="log", title=f"{TASKS[name].steps:,} steps", ylabel="held-out loss")
    axes.set_xlabel("rate, over our default or their tuned one")
    axes.set_xticks(FACTORS, ["⅛", "½", "1", "2", "8"])
    axes.minorticks_off()
    axes.grid(alpha=0.25)


def main() -> None:
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    for name, axes in zip(TASKS, figure.subplots(1, len(TASKS)), strict=True):
        compare(name, axes)
    figure.axes[0].legend()
    figure.savefig(RESULTS.with_name("rates.png"), dpi=100)
    header = ["burst", "loss before", "after", "steps to recover", "final loss"]
    print(table(header, list(map(_burst, METHODS))))
