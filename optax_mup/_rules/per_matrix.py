"""Runs a user's Optax transformation on the engine, one hidden matrix at a time."""

import functools
import numbers
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from optax_mup._engine import Fields, Job, MatrixRule, per_piece, run_jobs, step_lengths
from optax_mup._linalg.routes import FLOAT32
from optax_mup._linalg.workarounds import false_after
from optax_mup._rules import closures
from optax_mup._rules.flat import FlatTransformation, Model, Transformation, on_trees, zero_frozen
from optax_mup._rules.states import PerMatrixState, no_entry
from optax_mup._spec import LayoutLike, ParamSpec, as_layout
from optax_mup._trees import Arrays, path_of

# Nothing can be assumed of a user's function.
_users_rule = functools.partial(
    MatrixRule, sided=True, stateful=True, own_precision=True, unbatched_on_cpu=True
)


def _is_key(x: Any) -> bool:
    return isinstance(x, Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _stored(x: Any) -> Array:
    """A random key is kept as its bits, since JAX cannot pad or fill an array of keys."""
    return jax.random.key_data(x) if _is_key(x) else jnp.asarray(x)


def _as_given(x: Array, first: Any) -> Array:
    """The inverse of `_stored`. `first` is the same leaf of a fresh state."""
    return jax.random.wrap_key_data(x, impl=jax.random.key_impl(first)) if _is_key(first) else x


def _depending_on(weight: Array, state: Any) -> Any:
    """`state` unchanged, but computed from `weight`, so that it lands on the weight's mesh.

    A first state is often plain zeros. `jit` (JAX 0.10) would then drop the weights as unused, and
    with them the only argument that names the devices.
    """
    never = false_after(weight[0, 0])
    return jax.tree.map(lambda x: jnp.where(never, jnp.zeros_like(x), x), state)


def _init(tx: Transformation, weight: Array, captured: list[Array], **_: Any) -> Fields:
    state = jax.tree.map(_stored, closures.fill(tx, captured).init(weight))
    return {"state": _depending_on(weight, state)}


def _update(
    tx: Transformation,
    static: tuple[Any, ...],
    radius: Any,
    constrained: bool,
    update: Array,
    state: Any,
    unit: Array,
    step_unit: Array,
    extra: Any,
    captured: list[Array],
    weight: Array | None = None,
    **_: Any,
) -> Fields:
    structure, fixed = static
    given = structure.unflatten(
        a if a is not None else b for a, b in zip(extra, fixed, strict=True)
    )
    given |= {"unit": unit, "step_unit": step_unit, "radius": radius, "constrained": constrained}
    tx = closures.fill(tx, captured)
    if any(x.dtype == jnp.uint32 for x in jax.tree.leaves(state)):
        state = jax.tree.map(_as_given, state, tx.init(update))
    found: Any = tx.update(update, state, weight, **given)
    if not (isinstance(found, tuple) and len(found) == 2 and _shape(found[0]) == update.shape):
        raise ValueError(
            f"Inside `per_matrix`, `update` must return the pair (step, state), with a step of "
            f"shape {update.shape}. It returned {jax.tree.map(_shape, found)}."
        )
    return {"update": found[0].astype(update.dtype), "state": jax.tree.map(_stored, found[1])}


def _shape(x: Any) -> Any:
    return getattr(x, "shape", None)


def _traced_and_static(extra: dict[str, Any]) -> tuple[list[Any], tuple[Any, ...]]:
    """Splits the extra arguments for `jit`: arrays and numbers are traced, and the rest static."""
    leaves, structure = jax.tree.flatten(extra)
    traced = [
        x if isinstance(x, Array | np.ndarray | numbers.Number) and type(x) is not bool else None
        for x in leaves
    ]
    fixed = tuple(x if own is None else None for x, own in zip(leaves, traced, strict=True))
    return traced, (structure, fixed)


def _is_uneven(spec: ParamSpec) -> bool:
    return len(set(spec.in_sizes)) > 1 or len(set(spec.out_sizes)) > 1


def _packed(model: Model, results: dict[str, Fields]) -> PerMatrixState:
    """The engine gives a tuple of states, one for each run of equal pieces. Most have only one."""
    runs = {spec: results[spec.path]["state"] for spec in model.matrices}
    states = {spec.path: each if _is_uneven(spec) else each[0] for spec, each in runs.items()}
    return PerMatrixState(model.tree.mirror(states))


def _unpacked(model: Model, state: PerMatrixState) -> Iterator[tuple[ParamSpec, tuple[Any, ...]]]:
    specs = {spec.path: spec for spec in model.matrices}
    found = jax.tree.leaves_with_path(
        state.inner_states, lambda keys, _: path_of(keys) in specs, is_leaf_takes_path=True
    )
    states = {path_of(keys): own for keys, own in found}
    for path, spec in specs.items():
        own = states.get(path, optax.MaskedNode())
        fits = all(
            x.shape[: len(spec.stack_shape)] == spec.stack_shape for x in jax.tree.leaves(own)
        )
        if isinstance(own, optax.MaskedNode) or not fits:
            raise no_entry("per_matrix", path)
        yield spec, tuple(own) if _is_uneven(spec) else (own,)


def per_matrix(tx: optax.GradientTransformation, *, layout: LayoutLike = None) -> Transformation:
    """Applies any Optax transformation to each hidden matrix by itself. This is how to add a rule.

    `tx.init` gets one weight, and `tx.update` gets `(update, state, weight)`. Each is a single
    (in, out) matrix in float32 or float64, whatever slice, piece or convolution it comes from. Its
    state may have any shapes. Other roles pass unchanged, and frozen parameters get zeros.

    If `tx` takes extra arguments, it gets those of the outer `update`, and these four. `unit` is
    `scale × sqrt(out / in)`, in which radii are measured. `step_unit` is the norm of a step at
    learning rate 1, which also follows the multipliers and `step_scaling`. `radius` and
    `constrained` are those of its `ParamSpec`.

    Example:
      >>> import jax.numpy as jnp, optax, optax_mup as mup
      >>> def update(step, state, weight, *, step_unit, **_):
      ...     return step_unit * mup.msign(step), state
      >>> tx = mup.per_matrix(optax.GradientTransformationExtraArgs(lambda weight: (), update))
      >>> grads = {"kernel": jnp.eye(2, 8), "bias": jnp.ones(8)}
      >>> steps, _ = tx.update(grads, tx.init(grads))
      >>> print(f"{jnp.linalg.norm(steps['kernel'], 2):.1f} {steps['bias'][0]}")
      2.0 1.0
    """
    if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
        raise TypeError(
            f"`per_matrix` needs an Optax transformation, got {tx!r}. Wrap your functions in "
            "`optax.GradientTransformationExtraArgs(init, update)`."
        )
    # With new function objects, `jit` traces the rule anew, and sees any helper that has changed.
    fresh: Any = map(functools.partial, optax.with_extra_args_support(tx))
    inner, captured = closures.hoist(Transformation(*fresh))

    def init(model: Model) -> PerMatrixState:
        rule = _users_rule(_init, (inner,))
        jobs = [Job(rule, spec, {"weight": model.weights[spec.path]}) for spec in model.matrices]
        return _packed(model, run_jobs(jobs, FLOAT32, captured=captured))

    def update(updates: Arrays, state: Any, model: Model) -> tuple[Arrays, PerMatrixState]:
        (extra, static), jobs = _traced_and_static(model.extra), []
        for spec, own in _unpacked(model, state):
            rule = _users_rule(_update, (inner, static, spec.radius, spec.constrained))
            fields = {"update": updates[spec.path], "state": own}
            fields |= {"unit": per_piece(spec, "unit"), "step_unit": step_lengths(spec)}
            fields |= {"weight": model.weights[spec.path]} if model.weights else {}
            jobs.append(Job(rule, spec, fields))
        results = run_jobs(jobs, FLOAT32, extra=extra, captured=captured)
        steps = {path: x["update"].astype(updates[path].dtype) for path, x in results.items()}
        return zero_frozen(updates, model) | steps, _packed(model, results)

    return on_trees(FlatTransformation(init, update), as_layout(layout))
