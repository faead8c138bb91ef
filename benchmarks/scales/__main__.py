"""Trains tasks whose data have scales of their own, by `mup.prepare` and by a tuned AdamW."""

import argparse
import functools
import sys
from typing import Any

import jax
import numpy as np
import optax

import optax_mup as mup
from benchmarks.scales.tasks import TASKS, Task

_HELD_OUT, _RATE_STEP = 16, 10**0.5


def _train(task: Task, tx: Any, params: Any, key: Any) -> Any:
    """The score on held-out batches after a whole run."""

    def step(carry: Any, key: Any) -> Any:
        params, state = carry
        grads = jax.grad(task.loss)(params, *task.data(key, task.batch))
        updates, state = tx.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), None

    (params, _), _ = jax.lax.scan(
        step, (params, tx.init(params)), jax.random.split(key, task.steps)
    )
    score, keys = task.score or task.loss, jax.random.split(jax.random.key(1000), _HELD_OUT)
    return jax.lax.map(lambda key: score(params, *task.data(key, task.batch)), keys).mean()


def _start(task: Task, seed: int) -> tuple[Any, Any, Any]:
    key = jax.random.key(seed)
    return key, jax.jit(task.init)(key), task.data(key, task.batch)


def adamw(task: Task, seeds: range) -> tuple[float, list[float]]:
    """The best of three or more rates, so that it has a worse one on each side, and its scores."""

    @jax.jit
    def run(rate: Any, params: Any, key: Any) -> Any:
        # The recipe's own warm-up and fall.
        shares = np.array([0, 0.02, 1]) * task.steps, np.array([0, 1, 0])
        tx = optax.adamw(lambda count: rate * jax.numpy.interp(count + 0.5, *shares), b2=0.95)
        return _train(task, tx, params, key)

    starts = [_start(task, seed) for seed in seeds]

    @functools.cache
    def score(power: int, seed: int = 0) -> float:
        key, params, _ = starts[seed]
        return np.nan_to_num(float(run(task.rate * _RATE_STEP**power, params, key)), nan=np.inf)

    best = 0
    while (better := min((best, best - 1, best + 1), key=lambda x: score(x, 0))) != best:
        best = better
    return task.rate * _RATE_STEP**best, [score(best, seed) for seed in seeds]


def one_call(task: Task, key: Any, params: Any, batch: Any) -> tuple[Any, mup.Layout]:
    params, _, layout = mup.prepare(key, task.loss, params, *batch, steps=task.steps)
    return params, layout


def three_calls(task: Task, key: Any, params: Any, batch: Any) -> tuple[Any, mup.Layout]:
    layout = mup.infer_layout(task.loss, params, *batch)
    return mup.initialize(key, params, radius=1.0, head_radius=0.1, layout=layout), layout


def ours(task: Task, seeds: range) -> list[list[float]]:
    """The scores after one call, and after three. Equal layouts share a compiled run."""

    @functools.partial(jax.jit, static_argnums=0)
    def run(layout: mup.Layout, params: Any, key: Any) -> Any:
        return _train(task, mup.recipe(task.steps, layout=layout), params, key)

    def score(calls: Any, seed: int) -> float:
        key, params, batch = _start(task, seed)
        params, layout = calls(task, key, params, batch)
        return float(run(layout, params, key))

    return [[score(calls, seed) for seed in seeds] for calls in (one_call, three_calls)]


def main() -> int:
    tasks = {make.__name__: make for make in TASKS}
    parser = argparse.ArgumentParser("python -m benchmarks.scales", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(tasks)}; all by default")
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    if unknown := set(given.names) - set(tasks):
        parser.error(f"unknown: {', '.join(unknown)}. Choose from {', '.join(tasks)}")
    print(f"{'Task':20}{'AdamW: rate':>12}{'loss':>22}{'prepare':>22}{'Three calls':>22}")
    for name in given.names or tasks:
        task, seeds = tasks[name](), range(given.seeds)
        rate, baseline = adamw(task, seeds)
        cells = (f"{np.mean(x):.3g} ± {np.std(x):.1g}" for x in (baseline, *ours(task, seeds)))
        print(f"{name:20}{rate:12.1g}" + "".join(f"{cell:>22}" for cell in cells), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
