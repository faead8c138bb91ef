"""Trains one model for a few steps from each seed, and measures its activations."""

import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from optax_mup._spec import infer_layout
from optax_mup._tables import some
from optax_mup._tools.built import Parts
from optax_mup._tools.coord.signals import Signals
from optax_mup._tools.coord.slopes import ATTENTION, Measures
from optax_mup._tools.initialize import initialize
from optax_mup._trees import flatten


class Task(NamedTuple):
    """The arguments of `coord_check` that are the same at every size."""

    loss: Callable[..., Any]
    batches: Sequence[Any]
    activations: Callable[..., Mapping[str, Any]] | None
    seeds: int
    infer: bool


def _rms(x: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return float(np.sqrt(np.mean(np.square(x, dtype=float))))


def _edited(params: Any, edit: Callable[[str, np.ndarray], np.ndarray]) -> Any:
    flat = flatten(params)
    new = {path: edit(path, np.asarray(x)).astype(x.dtype) for path, x in flat.arrays.items()}
    placed = {p: x.sharding for p, x in flat.arrays.items() if getattr(x, "committed", False)}
    return flat.replace({path: jax.device_put(x, placed.get(path)) for path, x in new.items()})


def _reshuffled(params: Any, axes: Mapping[str, int], seed: int) -> Any:
    """Another draw of the same model, for which `build` has no argument.

    Shuffling each matrix's inputs keeps its singular values and its zeros, and makes the layers
    meet in a new way.
    """
    rng = np.random.default_rng(seed)
    return _edited(params, lambda p, x: rng.permutation(x, axes[p]) if p in axes else x)


def measure(parts: Parts, task: Task, optimizer: Any) -> Measures:
    """`optimizer` is a transformation, or with `task.infer` a function of `layout`."""
    params, assemble, _ = parts
    probe, tx, layout = task.batches[0], optimizer, None

    def loss(params: Any, batch: Any) -> Any:
        return task.loss(*assemble(params), batch)

    if task.infer:
        layout = infer_layout(loss, params, probe)
        tx = optimizer(layout=layout)
    signals = Signals(loss, params, probe, layers=task.activations is None)

    if signals.unseen:
        warnings.warn(
            f"The check cannot see what {some(list(map(repr, signals.unseen)))} compute, as "
            "inside a `shard_map` or a kernel. Pass `activations` that include their outputs.",
            stacklevel=4,
        )

    def observe(params: Any) -> tuple[dict[str, np.ndarray], dict[str, dict[str, float]]]:
        given = task.activations(*assemble(params), probe) if task.activations else {}
        if not isinstance(given, Mapping):
            raise TypeError("`activations` must return a dict of arrays by the layers' names.")
        seen, numbers = signals.of(params)
        given = {str(name): np.asarray(x, np.float32) for name, x in given.items()}
        # What the user's activations are made from is not known, so any before them may be.
        before = [x for name, x in seen.items() if signals.facts[name]["kind"] == ATTENTION][:1]
        inputs = math.prod(_rms(x) or 1 for x in before)
        for name, x in given.items():
            numbers[name] = numbers.get(name, {}) | {"inputs": inputs}
            inputs *= _rms(x) or 1
        return given | seen | given, numbers

    @jax.jit
    def step(params: Any, state: Any, batch: Any) -> tuple[Any, Any]:
        updates, state = tx.update(jax.grad(loss)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    redraw = jax.jit(functools.partial(initialize, layout=layout))
    init, rows = jax.jit(tx.init), {}
    for seed in range(task.seeds):
        if task.infer:
            start = redraw(jax.random.key(seed), params)
        else:
            start = _reshuffled(params, signals.inner_axes, seed) if seed else params
        (first, numbers), trained, state = observe(start), start, init(start)
        if not first:
            raise ValueError(
                "`loss` has no layer that could be measured. Pass `activations`, a function like "
                "`loss` that returns a dict of arrays by layer."
            )
        for name, x in first.items():
            row = rows.setdefault(name, {"sizes": [], "changes": [], **signals.facts.get(name, {})})
            row["sizes"].append([_rms(x)])
            row["changes"].append([0.0])
            row["entries"] = x.size
            for key, number in numbers[name].items():
                row.setdefault(key, []).append(number)
        for batch in task.batches:
            trained, state = step(trained, state, batch)
            for name, x in observe(trained)[0].items():
                rows[name]["sizes"][-1].append(_rms(x))
                with np.errstate(all="ignore"):
                    rows[name]["changes"][-1].append(_rms(x - first[name]))

    if still := [name for name, row in rows.items() if not np.any(row["changes"])]:
        # A layer with no parameter before it cannot move, and so says nothing either way.
        noise = np.random.default_rng(0).standard_normal
        before, after = (
            observe(params)[0],
            observe(_edited(params, lambda _, x: x + noise(x.shape)))[0],
        )
        for name in still:
            rows[name]["fixed"] = bool(np.array_equal(before[name], after[name]))
    for row in rows.values() if task.infer else ():
        # A traced layout knows the groups, so they are not to blame.
        row.pop("groups", None)
    means = lambda row: {k: np.mean(row[f"{k}s"], 0).tolist() for k in ("size", "change")}  # noqa: E731
    return {name: means(row) | row for name, row in rows.items()}
