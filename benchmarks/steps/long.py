"""What the bound buys in runs of 20,000 steps, on data that does not repeat."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.steps import gpt, search
from benchmarks.steps.baselines import optax_adamw, optax_muon
from benchmarks.steps.race import START
from benchmarks.steps.runs import Method, Setup, remembered, train
from benchmarks.steps.tasks import Batch, Task, problem

TASK = Task("library", 32, 2, 8, 20_000)
FACTORS = (0.125, 0.5, 1, 2, 8)
# The steps whose batches are bad, and how often the loss is looked at after them.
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


def outcome(method: Method, burst: bool = False, **settings: Any) -> Outcome:
    made = problem(TASK._replace(steps=0))
    loss, largest, seen = jax.jit(made.loss), jax.jit(gpt.largest_logits), {}
    looks = [BURST.start - 1, *range(BURST.stop - 1, BURST.stop + 2000, _EVERY)] if burst else []

    def watch(step: int, params: Any) -> None:
        if step % 200 == 0:
            seen.setdefault("logits", []).append(float(largest(params, made.held_out[0][0]).max()))
        if step in looks:
            seen[step] = float(np.mean([loss(params, batch) for batch in made.held_out[::12]]))
        if step == TASK.steps - 1:
            rounded = jax.tree.map(_in_8_bits, params)
            seen["8 bits"] = float(np.mean([loss(rounded, batch) for batch in made.held_out]))

    def run() -> Outcome:
        final = train(TASK, method, 0, settings, watch, _spoiled if burst else lambda _, x: x)
        return Outcome(final, seen["8 bits"], max(seen["logits"]), [seen[i] for i in looks])

    return Outcome(*remembered(f"long {method.__name__} {sorted(settings.items())} {burst}", run))


def muon(steps: int, layout_with: Any, *, rate: float, adam_share: float, decay: float) -> Setup:
    """Adam's rate is a share of Muon's, so that one factor moves both."""
    given = {"rate": rate, "adam_rate": adam_share * rate, "decay": decay}
    return optax_muon(steps, layout_with, **START | given)


# Where each one's search starts. It tries the settings in this order.
BASELINES: dict[str, tuple[Callable[..., Setup], dict[str, float]]] = {
    "optax.contrib.muon": (muon, {"rate": 0.008, "decay": 0.025, "adam_share": 1.0}),
    "optax.adamw": (optax_adamw, {"rate": 0.008, "decay": 0.05}),
}


@functools.cache
def tuned(name: str) -> tuple[dict[str, float], int]:
    method, start = BASELINES[name]
    return search.tune(lambda **given: outcome(method, **given).loss, start, list(start))
