"""Watches whole runs: every norm by float64 SVD at every step, and the largest attention logit."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

import optax_mup as mup
from benchmarks.steps import gpt
from benchmarks.steps.ablation import TASK
from benchmarks.steps.baselines import optax_muon
from benchmarks.steps.race import START
from benchmarks.steps.runs import Setup, layout_of, recipe, remembered, train
from benchmarks.steps.tasks import problem
from optax_mup._tables import table


def capped(steps: int, layout_with: Callable[..., mup.Layout], **settings: float) -> Setup:
    def logits(params: Any, batch: Any) -> dict[str, Any]:
        found = enumerate(gpt.largest_logits(params, batch[0]))
        return {"max_logits": {f"blocks/{i}/qkv": heads for i, heads in found}}

    tx, start, _ = recipe(steps, layout_with, **settings)
    return Setup(
        optax.chain(tx, mup.qk_clip(30.0, fused=True, layout=layout_with())), start, logits
    )


# In units: the recipe's radius times its factors.
_RADII = {"embedding": 6, "gain": 12, "hidden": 4, "down": 8}
_MUON = START | {"rate": 0.08, "adam_rate": 0.04, "decay": 0.05}
RUNS: dict[str, tuple[Callable[..., Any], dict[str, float]]] = {
    "The recipe": (recipe, {"learning_rate": 0.04}),
    "The recipe, at 8 times the rate": (recipe, {"learning_rate": 0.32}),
    "The same, with qk_clip(30)": (capped, {"learning_rate": 0.32}),
    "Optax's Muon": (optax_muon, _MUON),
    "Optax's Muon, at 8 times the rates": (optax_muon, _MUON | {"rate": 0.64, "adam_rate": 0.32}),
}


def _ratio(spec: mup.ParamSpec, x: np.ndarray) -> float:
    if spec.role == "gain":
        norm = np.abs(x).max()
    elif spec.role == "embedding":
        norm = np.sqrt(np.mean(x**2, 1)).max()
    else:
        pieces = np.split(x, len(spec.out_sizes), 1)
        norm = max(np.linalg.norm(w, 2) * (w.shape[0] / w.shape[1]) ** 0.5 for w in pieces)
    return norm / spec.scale / _RADII["down" if spec.path.endswith("down") else spec.role]


def _watched(name: str) -> list[float]:
    made, worst, logits = problem(TASK), [], []
    shapes = jax.eval_shape(made.init, jax.random.key(0))
    specs = mup.resolve(shapes, layout=layout_of(made)).values()
    largest_logit = jax.jit(gpt.largest_logits)

    def watch(_: int, params: Any) -> None:
        weights = (np.array(x, np.float64) for x in jax.tree.leaves(params))
        worst.append(max(map(_ratio, specs, weights)))
        logits.append(float(largest_logit(params, made.held_out[0][0]).max()))

    method, settings = RUNS[name]
    return [train(TASK, method, 0, settings, watch), max(worst), worst[-1], max(logits)]


def main() -> None:
    found = {name: remembered(f"bounds {name}", functools.partial(_watched, name)) for name in RUNS}
    rows = [[name, *(f"{x:.5g}" for x in own)] for name, own in found.items()]
    print(table(["run", "loss", "peak norm / bound", "at the end", "largest logit"], rows))
