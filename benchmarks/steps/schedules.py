"""A run that is extended after its end, and the peak that suits a plateau."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

import optax_mup as mup
from benchmarks.steps.race import SEEDS
from benchmarks.steps.runs import Setup, final_loss, recipe
from benchmarks.steps.tasks import Task
from optax_mup._recipe import defaults

TASK = Task("shakespeare", 64, 2, 12, 1000)
_COOLDOWN = 0.2


def doubled(steps: int, layout_with: Callable[..., mup.Layout]) -> Setup:
    """A whole run of half the steps, whose state a recipe for all of them takes up."""
    (first, start, _), second = recipe(steps // 2, layout_with), recipe(steps, layout_with).tx

    def update(grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        early = state[-1].count < steps // 2
        return jax.lax.cond(early, first.update, second.update, grads, state, params)

    return Setup(optax.GradientTransformation(first.init, update), start)  # pyright: ignore


def _behind(task: Task, method: Any, **settings: Any) -> str:
    """The loss over that of the plain recipe."""
    each = [final_loss(task, method, i, **settings) - final_loss(task, recipe, i) for i in SEEDS]
    return f"{np.mean(each):+.3f} ± {np.std(each, ddof=1):.3f}"


def main() -> None:
    for steps in (400, TASK.steps):
        print(f"Doubled from {steps // 2} steps: {_behind(TASK._replace(steps=steps), doubled)}")
    peak = defaults(TASK.steps, cooldown=_COOLDOWN)["learning_rate"]
    for factor in (1 / 1.5, 1, 1.5):
        behind = _behind(TASK, recipe, cooldown=_COOLDOWN, learning_rate=factor * peak)
        print(f"A plateau at {factor:.2g} times its default peak: {behind}", flush=True)
