"""Trains with the weights stored in bfloat16, beside float32. The model computes in float32."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

import optax_mup as mup
from benchmarks.steps.runs import Setup, final_loss, recipe
from benchmarks.steps.tasks import Task
from optax_mup._tables import table

STORAGES = ("float32", "bfloat16", "bfloat16, to nearest")
# The default rate of this run, and that of one of 300,000 steps.
TASK, RATES, SEEDS = Task("shakespeare", 64, 2, 12, 1000), (0.026, 0.0026), (0, 1, 2)
_FIXED: dict[str, Any] = {"weight_decay": 0.05, "radius": 4.0, "max_logit": None}


def stored(params: Any, storage: str) -> Any:
    return optax.tree.cast(params, jnp.dtype(storage.partition(",")[0]))


def rounding(tx: Any, storage: str) -> Any:
    """Shown float32 copies, an optimizer leaves the rounding to `optax.apply_updates`."""
    if "nearest" not in storage:
        return tx
    return optax.GradientTransformation(
        lambda params: tx.init(stored(params, "float32")),
        lambda updates, state, params=None: tx.update(updates, state, stored(params, "float32")),
    )


def recipe_in(steps: int, layout: Callable[..., mup.Layout], storage: str, **given: Any) -> Setup:
    tx, start, _ = recipe(steps, layout, **_FIXED, **given)
    return Setup(rounding(tx, storage), lambda key, params: stored(start(key, params), storage))


def main() -> None:
    def cell(storage: str, rate: float) -> str:
        given = {"storage": storage, "learning_rate": rate}
        losses = [final_loss(TASK, recipe_in, seed, **given) for seed in SEEDS]
        return f"{np.mean(losses):.3f} ± {np.std(losses, ddof=1):.3f}"

    rows = [[storage, *(cell(storage, rate) for rate in RATES)] for storage in STORAGES]
    print(table(["weights", *(f"rate {rate:g}" for rate in RATES)], rows))
