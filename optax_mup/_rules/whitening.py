"""The recipe's direction for hidden matrices: Muon's, preconditioned on the input side."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import DTypeLike

from optax_mup import _checks
from optax_mup._engine import (
    WHITENER,
    Fields,
    Job,
    MatrixRule,
    along,
    kept_in_place,
    piece_index,
    run_jobs,
    step_factors,
    step_lengths,
)
from optax_mup._linalg.routes import Route
from optax_mup._linalg.whiten import LONGEST_STEP, block_side, whitened_sign
from optax_mup._linalg.workarounds import false_after
from optax_mup._rules.flat import FlatTransformation, Model, Transformation, on_trees, zero_frozen
from optax_mup._rules.idle import has_gradient
from optax_mup._rules.states import WhiteningState, no_entry
from optax_mup._spec import LayoutLike, ParamSpec, as_layout
from optax_mup._spec.param import piece_labels
from optax_mup._trees import Arrays, flatten

_NS_STEPS = 3
_REFRESH_PERIOD = 4
# A wide matrix's whitener needs fewer columns than it has, so `_shape` halves them to save memory.
# They stay a multiple of this, so that any mesh that shards the parameter still fits.
_LEAST_HALF = 512
# Past these limits a convolution's whole whitener would dwarf it, or take more than half a GiB.
_LONGEST_ASPECT, _MOST_INPUTS = 12, 2**14
_WATCHED: ContextVar[dict[str, ParamSpec]] = ContextVar("specs")


@contextlib.contextmanager
def watching_specs() -> Iterator[dict[str, ParamSpec]]:
    """Collects the spec of each matrix that `init` makes a whitener for, while it is open.

    `upgrade_state` needs them to lay out saved whiteners, and an Optax chain hides its layout.
    """
    specs: dict[str, ParamSpec] = {}
    token = _WATCHED.set(specs)
    try:
        yield specs
    finally:
        _WATCHED.reset(token)


def longest_step(spec: ParamSpec) -> np.ndarray:
    """A bound on the spectral norm of each slice's and piece's result."""
    return LONGEST_STEP * step_lengths(spec)


def _shape(spec: ParamSpec) -> tuple[int, ...]:
    """The whitener's shape: the parameter's, but with the columns that its blocks need."""
    shape = list(spec.shape)
    if len(spec.pieces) == len(spec.out_axes) == 1:
        (axis,), (inputs,) = spec.out_axes, spec.in_sizes
        # A convolution gets a single block, since inputs across its window are much alike.
        if len(spec.in_axes) > 1 and inputs <= min(_LONGEST_ASPECT * shape[axis], _MOST_INPUTS):
            shape[axis] *= math.ceil(inputs / shape[axis])
        while (
            shape[axis] % (2 * _LEAST_HALF) == 0 and spec.shape[axis] >= shape[axis] >= 2 * inputs
        ):
            shape[axis] //= 2
    return tuple(shape)


def _in_each_piece(sizes: tuple[int, ...], interleave: int) -> np.ndarray:
    """Each feature's place within its own piece."""
    labels, places = piece_labels(sizes, interleave), np.zeros(sum(sizes), np.int32)
    for piece, n in enumerate(sizes):
        places[labels == piece] = np.arange(n)
    return places


def _resized(x: Array, axis: int, length: int) -> Array:
    """`x` cut or repeated to this length, which keeps its sharding."""
    if length < x.shape[axis]:
        return lax.slice_in_dim(x, 0, length, axis=axis)
    return jnp.concatenate([x] * (length // x.shape[axis]), axis)


@functools.partial(jax.jit, static_argnums=0)
def _identity(spec: ParamSpec, weight: Array) -> Array:
    """The first whitener. It depends on the weight only so that XLA shards the two alike."""
    shape, like = _shape(spec), weight
    columns = spec.out_sizes
    if shape != spec.shape:
        (axis,) = spec.out_axes
        columns = (shape[axis],)
        like = _resized(like, axis, shape[axis])
    sides = np.array([block_side(*pair) for pair in itertools.product(spec.in_sizes, columns)])
    row = along(shape, spec.in_axes, _in_each_piece(spec.in_sizes, 1))
    column = along(shape, spec.out_axes, _in_each_piece(columns, spec.interleave))
    ones = jnp.remainder(row, sides.astype(np.int32)[piece_index(spec)]) == column
    dtype = jnp.float64 if weight.dtype == jnp.float64 else jnp.float16
    return (ones | false_after(like)).astype(dtype)


def _step(ns_steps: int, route: Route, update: Array, whitener: Array, refresh: Array) -> Fields:
    step, whitener = whitened_sign(route, update, whitener, refresh, ns_steps)
    return {"update": step, WHITENER: whitener}


def whiten(ns_steps: int | None, ns_dtype: DTypeLike | None) -> FlatTransformation:
    steps, storage = _checks.count("ns_steps", ns_steps, _NS_STEPS), _checks.ns_dtype(ns_dtype)
    rule = MatrixRule(_step, (steps,), scale_free=True, sided=True)

    def init(model: Model) -> WhiteningState:
        _WATCHED.get({}).update({spec.path: spec for spec in model.matrices})
        # Without their paths, leaves of one kind share one compiled program.
        first = {
            spec.path: _identity(dataclasses.replace(spec, path=""), model.weights[spec.path])
            for spec in model.matrices
        }
        return WhiteningState(jnp.zeros((), jnp.int32), model.tree.mirror(first, boxed=True))

    def update(updates: Arrays, state: Any, model: Model) -> tuple[Arrays, WhiteningState]:
        if not isinstance(state, WhiteningState):
            raise ValueError(
                "This state is not one that `init` makes. If an earlier release saved it, call "
                "`state = mup.upgrade_state(state, tx, params)` first."
            )
        stored, jobs = flatten(state.whitener), []
        for spec in model.matrices:
            whitener = stored.arrays.get(spec.path)
            if whitener is None or whitener.shape != _shape(spec):
                raise no_entry("scale_by_whitened_msign", spec.path)
            fields = {"update": updates[spec.path], WHITENER: whitener}
            jobs.append(Job(rule, spec, fields, has_gradient(spec, model) * step_factors(spec)))
        refresh = (state.count % _REFRESH_PERIOD == 0) & model.finite
        found = run_jobs(jobs, storage, refresh=refresh)
        new = {path: own["update"].astype(updates[path].dtype) for path, own in found.items()}
        whiteners = {path: own[WHITENER] for path, own in found.items()}
        whiteners = stored.replace(kept_in_place(whiteners, stored.arrays))
        state = WhiteningState(optax.safe_increment(state.count), whiteners)
        return zero_frozen(updates, model) | new, state

    return FlatTransformation(init, update)


def scale_by_whitened_msign(
    *, ns_steps: int | None = None, ns_dtype: DTypeLike | None = None, layout: LayoutLike = None
) -> Transformation:
    """Replaces each hidden matrix's update `M` by `Qᵀ msign(QM)`, where `Q` whitens its inputs.

    It goes after momentum, in place of `scale_by_msign`. The step is scaled towards the Frobenius
    norm of a sign that is one unit long, and its spectral norm is at most 3.3 units. It descends at
    least as far as `M / ‖M‖_F` would. Other roles pass unchanged. The state is `Q`, in float16,
    which is learned from every fourth update by matrix products. It is block diagonal, with no
    block larger than the matrix has outputs. A convolution's is whole, up to 16,384 inputs and 12
    times its outputs.

    Args:
      ns_steps: Newton-Schulz steps. None is 3. Fewer than 5 give a rough sign, within a half of 1.
      ns_dtype: the storage type of the iterations, as for `msign`.
      layout: a `Layout`, or a dict of `Rule`s by path pattern.

    Example:
      >>> import jax, jax.numpy as jnp, optax_mup as mup
      >>> grads, tx = {"w": jnp.diag(jnp.array([10.0, 1.0]))}, mup.scale_by_whitened_msign()
      >>> state = tx.init(grads)
      >>> for _ in range(400):
      ...     steps, state = jax.jit(tx.update)(grads, state)
      >>> print(*(f"{x:.1f}" for x in jnp.diag(steps["w"])))  # The quiet input goes further.
      0.9 1.3
    """
    return on_trees(whiten(ns_steps, ns_dtype), as_layout(layout))
