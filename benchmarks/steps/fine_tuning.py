"""How far the default rate of `prepare(..., pretrained=True)` is from the best, beside AdamW."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_mup as mup
from benchmarks.steps.checkpoints import MINILM, TINY, Tuning, clothes, code, passages, verse
from benchmarks.steps.runs import remembered
from optax_mup._recipe import rise_and_fall
from optax_mup._rules.states import RelativeState
from optax_mup._tables import table
from optax_mup._tools.pretrained import default_rate

# Each task, and for each length of run the rate at which the search for AdamW's best starts.
TASKS: dict[str, tuple[Callable[[], Tuning], dict[int, float]]] = {
    "BERT-Tiny, passages, full": (lambda: passages(TINY, 0), {25: 1e-3, 400: 1e-3}),
    "BERT-Tiny, code, full": (lambda: code(TINY, 0), {25: 5e-4, 400: 1e-3}),
    "BERT-Tiny, code, rank 8": (lambda: code(TINY, 8), {400: 4e-3}),
    "MiniLM, passages, full": (lambda: passages(MINILM, 0), {50: 1.25e-4}),
    # The defaults were fixed before these were run.
    "DistilGPT2, verse, rank 4": (lambda: verse(4), {50: 4e-3}),
    "DINOv2, clothes, full": (clothes, {25: 7.5e-6}),
}
# AdamW gets a higher peak rate for a new head, as its users would give it by hand.
_HEAD_RATE = 0.01

Train = Callable[[float], float]


def _trainer(task: Tuning, steps: int, optimizer: Callable[[Any], Any]) -> Callable[..., float]:
    """From a state and a rate to the held-out loss. It compiles once for all rates."""

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, state: Any, rate: float, *batch: Any) -> tuple[Any, Any]:
        updates, state = optimizer(rate).update(jax.grad(task.loss)(params, *batch), state, params)
        return optax.apply_updates(params, updates), state

    loss = jax.jit(task.loss)

    def train(state: Any, rate: float) -> float:
        params, state = jax.tree.map(jnp.array, (task.params, state))
        for i in range(steps):
            params, state = step(params, state, rate, task.frozen, task.batch(i))
        return float(np.mean([loss(params, task.frozen, batch) for batch in task.held_out()]))

    return train


def ours(task: Tuning, steps: int) -> Train:
    batch, key = (task.frozen, task.batch(0)), jax.random.key(0)
    _, tx, _ = mup.prepare(key, task.loss, task.params, *batch, steps=steps, pretrained=True)
    train, first = _trainer(task, steps, lambda _: tx), jax.jit(tx.init)(task.params)

    def state_at(rate: float) -> Any:
        """Every step is the rate times a size in the state, so scaling those needs no new `tx`."""
        scaled = functools.partial(optax.tree.scale, rate / default_rate(steps))
        return tuple(scaled(x) if isinstance(x, RelativeState) else x for x in first)

    return lambda rate: train(state_at(rate), rate)


def adamw(task: Tuning, steps: int) -> Train:
    def optimizer(rate: Any) -> optax.GradientTransformation:
        peaks = {name: _HEAD_RATE if name == "head" else rate for name in task.params}
        each: Any = {name: optax.adamw(rise_and_fall(steps, peak)) for name, peak in peaks.items()}
        by_part = optax.partition(each, {name: name for name in each})
        return optax.chain(optax.clip_by_global_norm(1.0), by_part)

    train = _trainer(task, steps, optimizer)
    return lambda rate: train(optimizer(rate).init(task.params), rate)


def search(name: str, steps: int, method: Callable[..., Train], start: float) -> dict[float, float]:
    """The loss by rate. It halves and doubles the rate until the best has two worse neighbours."""
    train, losses = functools.cache(lambda: method(TASKS[name][0](), steps)), {}
    best = start
    while waiting := [rate for rate in (best, best / 2, best * 2) if rate not in losses]:
        for rate in waiting:
            key = f"fine-tuning {name} {steps} {method.__name__} {rate:.3g}"
            losses[rate] = remembered(key, lambda rate=rate: train()(rate))
        best = min(losses, key=losses.__getitem__)
    return losses


def lowest(losses: dict[float, float]) -> float:
    """The rate at the bottom of a parabola through the best loss and its two neighbours."""
    best = min(losses, key=losses.__getitem__)
    below, at, above = (losses[best * factor] for factor in (0.5, 1, 2))
    return best * 2 ** ((below - above) / (2 * (below - 2 * at + above)))


def main() -> None:
    rows = []
    for name, (_, lengths) in TASKS.items():
        for steps, start in lengths.items():
            default = default_rate(steps)
            own, other = search(name, steps, ours, default), search(name, steps, adamw, start)
            losses = (own[default], min(own.values()), min(other.values()))
            rates = (f"{default:.2g}", f"{lowest(own) / default:.2f}")
            rows.append([name, str(steps), *rates, *(f"{x:.3f}" for x in losses)])
    heads = ["task", "steps", "default rate", "best / default", "default", "best", "AdamW's best"]
    print(table(heads, rows))
