"""Trains one method on one task, and remembers every result, so that a command can resume."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import optax_mup as mup
from benchmarks.steps.tasks import Batch, Problem, Task, problem
from optax_mup._recipe import first_radii

RESULTS = Path("runs/steps.jsonl")


class Setup(NamedTuple):
    tx: Any
    # From a key and the model's own first weights to those that training starts from.
    start: Callable[[Any, Any], Any] = lambda _, params: params
    # From the weights and a batch to any further arguments of `update`.
    extra: Callable[[Any, Any], dict[str, Any]] = lambda params, batch: {}


# From the steps, a function that traces the model's layout, and any settings.
Method = Callable[..., Setup]


def recipe(steps: int, layout_with: Callable[..., mup.Layout], **settings: Any) -> Setup:
    """As `mup.prepare` makes it."""
    layout = layout_with()
    return Setup(
        mup.recipe(steps, layout=layout, **settings),
        lambda key, params: mup.initialize(key, params, **first_radii(), layout=layout),
    )


def layout_of(made: Problem) -> mup.Layout:
    shapes = jax.eval_shape(made.init, jax.random.key(0))
    return mup.infer_layout(made.forward, shapes, made.batch(0, 0)[0])


@functools.lru_cache(maxsize=16)
def _compiled(task: Task, method: Method, fixed: tuple[Any, ...]) -> tuple[Any, Any, Any]:
    """Settings that are floats are arguments, so that a search over them compiles once."""
    made = problem(task._replace(steps=0))
    layout = functools.partial(layout_of, made)

    def start(key: Any, numbers: dict[str, float]) -> tuple[Any, Any]:
        setup = method(task.steps, layout, **dict(fixed), **numbers)
        params = setup.start(key, made.init(key))
        return params, setup.tx.init(params)

    def step(params: Any, state: Any, batch: Any, numbers: dict[str, float]) -> tuple[Any, Any]:
        tx, _, extra = method(task.steps, layout, **dict(fixed), **numbers)
        grads = jax.grad(made.loss)(params, batch)
        updates, state = tx.update(grads, state, params, **extra(params, batch))
        return optax.apply_updates(params, updates), state

    return jax.jit(start), jax.jit(step, donate_argnums=(0, 1)), jax.jit(made.loss)


def train(
    task: Task,
    method: Method,
    seed: int,
    settings: dict[str, Any],
    watch: Callable[[int, Any], None] = lambda step, params: None,
    spoil: Callable[[int, Batch], Batch] = lambda step, batch: batch,
) -> float:
    numbers = {name: x for name, x in settings.items() if isinstance(x, float)}
    fixed = tuple(sorted((name, x) for name, x in settings.items() if name not in numbers))
    (start, step, loss), made = _compiled(task, method, fixed), problem(task._replace(steps=0))
    numbers = jax.device_put(numbers)
    params, state = start(jax.random.key(seed), numbers)
    for i in range(task.steps):
        params, state = step(params, state, spoil(i, made.batch(seed, i)), numbers)
        watch(i, params)
    found = np.mean([loss(params, batch) for batch in made.held_out])
    return float(found) if np.isfinite(found) else np.inf


def remembered(key: str, compute: Callable[[], Any]) -> Any:
    """Each result is a line of its own, so that several processes can share the file."""
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.touch()
    known = dict(map(json.loads, RESULTS.read_text(encoding="utf-8").splitlines()))
    if key not in known:
        known[key] = compute()
        with RESULTS.open("a", encoding="utf-8") as file:
            print(json.dumps([key, known[key]]), file=file)
    return known[key]


def final_loss(task: Task, method: Method, seed: int = 0, **settings: Any) -> float:
    key = f"{tuple(task)} {method.__name__} {sorted(settings.items())} {seed}"
    return remembered(key, lambda: train(task, method, seed, settings))
