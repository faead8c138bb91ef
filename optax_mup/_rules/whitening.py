"""The recipe's direction for hidden matrices: Muon's, preconditioned on the input side."""

import math
import os
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import DTypeLike

from optax_mup import _checks
from optax_mup._engine import WHITENER, Fields, Job, MatrixRule, piece_index, run_jobs, step_lengths
from optax_mup._linalg.routes import Route
from optax_mup._linalg.whiten import LONGEST_STEP, block_side, whitened_sign
from optax_mup._rules.constraint import no_entry
from optax_mup._rules.flat import FlatTransformation, Model, Transformation, on_trees, zero_frozen
from optax_mup._rules.states import WhiteningState
from optax_mup._rules.steepest import step_factors
from optax_mup._spec import LayoutLike, ParamSpec, as_layout
from optax_mup._spec.param import piece_labels
from optax_mup._trees import Arrays, flatten

_NS_STEPS = 3
# The whitener is nudged at one step in this many.
REFRESH_PERIOD = int(os.environ.get("PERIOD", 4))
# A halved axis stays a multiple of this, so that any mesh that shards the parameter still fits.
_LEAST_HALF = 512


def longest_step(spec: ParamSpec) -> np.ndarray:
    """A bound on the spectral norm of each slice's and piece's result."""
    return LONGEST_STEP * step_lengths(spec)


def _shape(spec: ParamSpec) -> tuple[int, ...]:
    """The parameter's, but for the columns that a wide matrix's whitener can do without."""
    shape = list(spec.shape)
    if len(spec.pieces) == len(spec.out_axes) == 1:
        (axis,) = spec.out_axes
        while shape[axis] % (2 * _LEAST_HALF) == 0 and shape[axis] >= 2 * spec.in_sizes[0]:
            shape[axis] //= 2
    return tuple(shape)


def _identity(spec: ParamSpec, weight: Array) -> Array:
    """The first whitener. It is made from the weight, so that it is sharded alike."""
    shape = _shape(spec)

    def placed(numbers: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
        numbers = numbers[: math.prod(shape[axis] for axis in axes)]
        numbers = numbers.reshape([shape[axis] for axis in axes]).transpose(np.argsort(axes))
        return np.expand_dims(numbers, [axis for axis in range(len(shape)) if axis not in axes])

    rows = np.concatenate([np.arange(n, dtype=np.int32) for n in spec.in_sizes])
    sides = np.array([block_side(piece.fan_in, piece.fan_out) for piece in spec.pieces], np.int32)
    labels, columns = piece_labels(spec.out_sizes, spec.interleave), np.zeros(sum(spec.out_sizes), np.int32)
    for piece, n in enumerate(spec.out_sizes):
        columns[labels == piece] = np.arange(n)
    on_diagonal = jnp.remainder(placed(rows, spec.in_axes), sides[piece_index(spec)])
    ones = on_diagonal == placed(columns, spec.out_axes)
    blank = jnp.asarray(weight)[tuple(map(slice, shape))]
    never = (blank > 1) & (blank < 0)
    return (ones | never).astype(jnp.float64 if weight.dtype == jnp.float64 else jnp.float16)


def _step(ns_steps: int, route: Route, update: Array, whitener: Array, refresh: Array) -> Fields:
    step, whitener = whitened_sign(route, update, whitener, refresh, ns_steps)
    return {"update": step, WHITENER: whitener}


def whiten(ns_steps: int | None, ns_dtype: DTypeLike | None) -> FlatTransformation:
    steps, storage = _checks.count("ns_steps", ns_steps, _NS_STEPS), _checks.ns_dtype(ns_dtype)
    rule = MatrixRule(_step, (steps,), scale_free=True, sided=True)

    def matrices(model: Model) -> list[ParamSpec]:
        return [spec for spec in model.specs if spec.hidden and spec.trained]

    def init(model: Model) -> WhiteningState:
        first = {spec.path: _identity(spec, model.weights[spec.path]) for spec in matrices(model)}
        return WhiteningState(jnp.zeros((), jnp.int32), model.tree.mirror(first, boxed=True))

    def update(updates: Arrays, state: Any, model: Model) -> tuple[Arrays, WhiteningState]:
        stored, jobs = flatten(state.whitener), []
        for spec in matrices(model):
            whitener = stored.arrays.get(spec.path)
            if whitener is None or whitener.shape != _shape(spec):
                raise no_entry("scale_by_whitened_msign", spec.path)
            fields = {"update": updates[spec.path], WHITENER: whitener}
            jobs.append(Job(rule, spec, fields, step_factors(spec)))
        found = run_jobs(jobs, storage, refresh=state.count % REFRESH_PERIOD == 0)
        new = {path: own["update"].astype(updates[path].dtype) for path, own in found.items()}
        whiteners = stored.replace({path: own[WHITENER] for path, own in found.items()})
        state = WhiteningState(optax.safe_increment(state.count), whiteners)
        return zero_frozen(updates, model) | new, state

    return FlatTransformation(init, update)


def scale_by_whitened_msign(
    *, ns_steps: int | None = None, ns_dtype: DTypeLike | None = None, layout: LayoutLike = None
) -> Transformation:
    """Replaces each hidden matrix's update `M` by `Qᵀ msign(QM)`, where `Q` whitens its inputs.

    It goes after momentum, in place of `scale_by_msign`. The step has the Frobenius norm of a sign
    that is one unit long, so its spectral norm is somewhat above one unit. Other roles pass
    unchanged. The state is `Q`, an (in, in) matrix that is learned from the updates by matrix
    products. A matrix with more than 16,384 inputs, or 12 times its outputs, takes the plain sign.

    Args:
      ns_steps: Newton-Schulz steps. None is 5.
      ns_dtype: the storage type of the iterations, as for `msign`.
      layout: a `Layout`, or a dict of `Rule`s by path pattern.

    Example:
      >>> import jax, jax.numpy as jnp, optax_mup as mup
      >>> grads, tx = {"w": jnp.diag(jnp.array([10.0, 1.0]))}, mup.scale_by_whitened_msign()
      >>> state = tx.init(grads)
      >>> for _ in range(100):
      ...     steps, state = jax.jit(tx.update)(grads, state)
      >>> print(*(f"{x:.1f}" for x in jnp.diag(steps["w"])))  # The quiet input goes further.
      0.5 1.3
    """
    return on_trees(whiten(ns_steps, ns_dtype), as_layout(layout))
