"""Optax's own optimizers, on the model's own initialiser."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks.steps.runs import Setup


def trapezoid(steps: int, warmup: Any, cooldown: Any) -> optax.Schedule:
    """A rise to 1 and a straight fall to 0, each over a fraction of the steps."""

    def factor(step: Any) -> jax.Array:
        rise, fall = (step + 1) / (warmup * steps), (1 - step / steps) / cooldown
        return jnp.minimum(jnp.minimum(rise, fall), 1)

    return factor


def _matrices(params: Any) -> Any:
    return jax.tree.map(lambda x: x.ndim > 1, params)


def nanogpt_adamw(steps: int, _: Any) -> Setup:
    """The settings of nanoGPT's `train_shakespeare_char.py`."""
    rate = optax.warmup_cosine_decay_schedule(1e-3 / 101, 1e-3, 100, steps, 1e-4)
    adamw = optax.adamw(rate, b2=0.99, weight_decay=0.1, mask=_matrices)
    return Setup(optax.chain(optax.clip_by_global_norm(1.0), adamw))


def optax_adamw(steps: int, _: Any, *, rate: float, decay: float) -> Setup:
    """With the recipe's schedule and clip."""
    factor = trapezoid(steps, 0.02, 0.98)
    adamw = optax.adamw(lambda i: rate * factor(i), b2=0.99, weight_decay=decay, mask=_matrices)
    return Setup(optax.chain(optax.clip_by_global_norm(1.0), adamw))


_ADAMS = ("wte", "wpe", "head", "Dense", "bias")


def _hidden_axes(path: Any, x: Any) -> optax.contrib.MuonDimensionNumbers | None:
    """Tables, heads and vectors go to Adam, as Muon's authors advise."""
    where, axes = jax.tree_util.keystr(path), tuple(range(x.ndim))
    if x.ndim < 2 or any(name in where for name in _ADAMS):
        return None
    # In Flax's attention, these three have an output axis for the heads too.
    inputs = 1 if any(name in where for name in ("query", "key", "value")) else x.ndim - 1
    return optax.contrib.MuonDimensionNumbers(axes[:inputs], axes[inputs:])


def optax_muon(
    steps: int,
    _: Any,
    *,
    rate: float,
    adam_rate: float,
    decay: float,
    adam_decay: float,
    forget: float,
    forget_b1: float,
    forget_b2: float,
    warmup: float,
    cooldown: float,
    clip: float,
) -> Setup:
    """`forget` is 1 − momentum, and likewise for Adam's betas, so that a search can halve them."""
    factor = trapezoid(steps, warmup, cooldown)
    muon = optax.contrib.muon(
        lambda step: rate * factor(step),
        beta=1 - forget,
        weight_decay=decay,
        adam_b1=1 - forget_b1,
        adam_b2=1 - forget_b2,
        adam_weight_decay=adam_decay,
        adam_learning_rate=lambda step: adam_rate * factor(step),
        muon_weight_dimension_numbers=lambda tree: jax.tree.map_with_path(_hidden_axes, tree),
    )
    return Setup(optax.chain(optax.clip_by_global_norm(clip), muon))
