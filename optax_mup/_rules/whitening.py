"""The recipe's direction for hidden matrices: Muon's, preconditioned on the input side."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from optax_mup import _checks
from optax_mup._engine import Fields, MatrixRule, step_lengths
from optax_mup._linalg.msign import DEFAULT_STEPS, msign
from optax_mup._linalg.routes import Route, widen
from optax_mup._linalg.whiten import whitened_sign
from optax_mup._rules.flat import FlatTransformation, Model, Transformation, on_trees
from optax_mup._rules.per_matrix import first_states, placed_like, run_with_states
from optax_mup._spec import LayoutLike, ParamSpec, as_layout
from optax_mup._trees import Arrays

# A whitener has in × in entries. Past these limits it would dwarf its matrix, as in a router or in
# LoRA, or take more than a GiB.
_LONGEST_ASPECT, _MOST_INPUTS = 12, 2**14


def _start(weight: Array, **_: Any) -> Fields:
    inputs, outputs = weight.shape
    fits = inputs <= min(_LONGEST_ASPECT * outputs, _MOST_INPUTS)
    return placed_like(weight, jnp.eye(inputs, dtype=weight.dtype) if fits else ())


def _step(
    ns_steps: int, route: Route, update: Array, state: Any, length: Array, **_: Any
) -> Fields:
    if isinstance(state, tuple):
        return {"update": length * widen(msign(route, route.narrow(update), ns_steps)), "state": ()}
    step, whitener = whitened_sign(route, update, state, ns_steps)
    return {"update": length * step, "state": whitener}


def whiten(ns_steps: int | None, ns_dtype: DTypeLike | None) -> FlatTransformation:
    steps, storage = _checks.count("ns_steps", ns_steps, DEFAULT_STEPS), _checks.ns_dtype(ns_dtype)
    start = MatrixRule(_start, external=True)

    def job(spec: ParamSpec) -> tuple[MatrixRule, Fields]:
        return MatrixRule(_step, (steps,), external=True), {"length": step_lengths(spec)}

    def update(updates: Arrays, state: Any, model: Model) -> tuple[Arrays, Any]:
        return run_with_states(job, updates, state, model, storage)

    return FlatTransformation(lambda model: first_states(start, model), update)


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
