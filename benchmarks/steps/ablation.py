"""The recipe's step rebuilt from public transformations, with one part changed at a time.

It has a fixed decay, the rate of a small batch, and no cap on the logits or on the gains' rate.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_mup as mup
from benchmarks.steps import candidates
from benchmarks.steps.baselines import trapezoid
from benchmarks.steps.runs import Setup, final_loss
from benchmarks.steps.tasks import Task
from optax_mup._tables import table

TASK = Task("shakespeare", 64, 2, 48, 400)
SEEDS = (0, 1)
RECIPE: dict[str, Any] = {
    "direction": "whitened",
    **{"radius": 4.0, "first_radius": 1.0, "rate": 1.0, "decay": 0.05, "clip": 1.0},
    **{"embedding": 1.5, "gain": 3.0, "down": 2.0, "adam_b1": 0.7, "first_momentum": 0.9},
    **{"cautious": 0.0, "look_ahead": 0.0, "average": 0.0, "floor": 0.0},
}
CHANGES: dict[str, dict[str, Any]] = {
    "The recipe": {},
    "Plain msign": {"direction": "msign"},
    "Plain msign, at 1.5 times the rate": {"direction": "msign", "rate": 1.5},
    "SOAP before plain msign": {"direction": "soap", "rate": 1.5},
    "Muown's lengths, with plain msign": {"direction": "muown", "rate": 1.5},
    "NorMuon after the whitened msign": {"direction": "normuon"},
    "Adam's b1 at 0.9": {"adam_b1": 0.9},
    "No factor for embeddings": {"embedding": 1.0},
    "No factor for gains": {"gain": 1.0},
    "No factor for many inputs": {"down": 1.0},
    "No weight decay": {"decay": 0.0},
    "No gradient clip": {"clip": 1e9},
    "Radius 2": {"radius": 2.0},
    "No bound": {"radius": 1e3},
    "First weights at radius 2": {"first_radius": 2.0},
    "Cautious decay": {"decay": 0.0, "cautious": 0.1},
    "Look-ahead": {"look_ahead": 0.3},
    "A final average, with the rate ending at a tenth": {"average": 0.6, "floor": 0.1},
    "Momentum rising from 0.8": {"first_momentum": 0.8},
}


def _direction(name: str, layout: mup.Layout) -> optax.GradientTransformation:
    if name not in ("whitened", "normuon"):
        return mup.per_matrix(getattr(candidates, name)(), layout=layout)
    after = [mup.per_matrix(candidates.normuon(), layout=layout)] if name == "normuon" else []
    return optax.chain(mup.scale_by_whitened_msign(layout=layout), *after)


def _kind(path: Any) -> str:
    name = path[-1].key
    return "embedding" if name in ("wte", "wpe") else "gain" if name.startswith("ln") else "hidden"


def rebuilt(steps: int, layout_with: Callable[..., mup.Layout], **given: Any) -> Setup:
    layout, fall = layout_with(), trapezoid(steps, 0.02, 0.98)
    peak = given["rate"] * mup.transfer(None, steps=(steps, steps))["learning_rate"]

    def shape(count: Any) -> Any:
        return given["floor"] + (1 - given["floor"]) * fall(count)

    def sized(path: Any, step: Any, weight: Any) -> Any:
        decay = given["decay"] + given["cautious"] * (step * weight > 0)
        return step * (given["down"] if path[-1].key == "down" else 1) + decay * weight

    momentum = optax.linear_schedule(given["first_momentum"], 0.9, round(0.3 * steps))
    hidden = optax.chain(
        optax.inject_hyperparams(optax.trace)(momentum, nesterov=True),
        _direction(given["direction"], layout),
        optax.stateless(lambda steps, params: jax.tree.map_with_path(sized, steps, params)),
        optax.scale_by_learning_rate(peak),
    )
    parts: Any = {"hidden": hidden} | {
        role: mup.adamw(peak * given[role], b1=given["adam_b1"], layout=layout)
        for role in ("embedding", "gain")
    }

    def clipped(factor: float) -> optax.GradientTransformation:
        return mup.spectral_post_clip(factor * given["radius"], layout=layout)

    def labels(label: Callable[[Any], str]) -> Callable[[Any], Any]:
        return lambda tree: jax.tree.map_with_path(lambda path, _: label(path), tree)

    factors = {"hidden": 1.0, "down": 2.0, "embedding": 1.5, "gain": 3.0}
    tx = optax.chain(
        optax.clip_by_global_norm(given["clip"]),
        optax.partition(parts, labels(_kind)),
        optax.scale_by_schedule(shape),
        candidates.look_ahead(lambda count: given["look_ahead"] * jnp.asarray(shape(count))),
        candidates.final_average(steps, given["average"]),
        optax.partition(
            {name: clipped(factor) for name, factor in factors.items()},
            labels(lambda path: "down" if path[-1].key == "down" else _kind(path)),
        ),
    )
    radius = given["first_radius"]
    return Setup(tx, lambda key, params: mup.initialize(key, params, radius=radius, layout=layout))


def main() -> None:
    losses = {
        name: np.array([final_loss(TASK, rebuilt, seed, **RECIPE | change) for seed in SEEDS])
        for name, change in CHANGES.items()
    }
    rows = [
        [name, f"{own.mean():.4f}", *(f"{x:+.4f}" for x in own - losses["The recipe"])]
        for name, own in losses.items()
    ]
    print(table(["change", "loss", *(f"seed {seed}" for seed in SEEDS)], rows))
