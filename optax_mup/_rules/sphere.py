"""The Spectral Sphere Optimizer's step: steepest descent along the sphere, then back onto it."""

from typing import Any, get_args

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import DTypeLike

from optax_mup import _checks
from optax_mup._checks import Radius
from optax_mup._engine import SOLVER_PADDING, Fields, MatrixRule, run_jobs, step_lengths
from optax_mup._linalg import blocks
from optax_mup._linalg.msign import DEFAULT_STEPS
from optax_mup._linalg.routes import Route
from optax_mup._linalg.tangent import Solver, tangent_direction
from optax_mup._linalg.top import Estimator
from optax_mup._rules.constraint import Constraint
from optax_mup._rules.flat import FlatTransformation, Model, Transformation, at, on_trees
from optax_mup._rules.post_clip import clip_blocks
from optax_mup._rules.renormalize import given_a_radius, is_growing, retract, sphere_numbers
from optax_mup._rules.states import SphereState
from optax_mup._rules.steepest import steepest_job
from optax_mup._spec import LayoutLike, ParamSpec, as_layout
from optax_mup._trees import Arrays


def _step_matrix(
    solver: Solver,
    ns_steps: int,
    estimator: Estimator,
    route: Route,
    weight: Array,
    update: Array,
    length: Array,
    u: Array,
    v: Array,
    multiplier: Array,
    **rest: Array,
) -> Fields:
    # The update is minus the momentum, so `u` is negated too, to give λ and `h` the paper's signs.
    # A matrix inside the sphere must be free to grow, so its step is not held tangent.
    normal = jnp.where(is_growing(**rest), 0, -u)
    tangent = tangent_direction(route, update, normal, v, multiplier, solver, ns_steps)
    landed = retract(estimator, route, weight, length * tangent.direction, v=v, **rest)
    return landed | {"multiplier": tangent.multiplier, "residual": tangent.residual}


def _step_blocks(weight: Array, update: Array, length: Array, **rest: Array) -> Fields:
    return clip_blocks(weight, length * blocks.sign(update), **rest)


def sphere(
    learning_rate: optax.ScalarOrSchedule,
    radius: Radius,
    solver: Solver,
    estimator: Estimator,
    ns_steps: int | None,
    ns_dtype: DTypeLike | None,
    others_stepped: bool,
) -> FlatTransformation:
    """The constraint. The updates of constrained hidden matrices give it only a direction.

    So do all others, unless `others_stepped` says that they are steps which need at most a clip.
    """
    _checks.rate("learning_rate", learning_rate)
    _checks.radius(radius)
    _checks.choice("solver", solver, get_args(Solver))
    _checks.choice("estimator", estimator, get_args(Estimator))
    steps = _checks.count("ns_steps", ns_steps, DEFAULT_STEPS)
    hidden = MatrixRule(
        _step_matrix, (solver, steps, estimator), padding=SOLVER_PADDING, scale_free=True
    )
    others = MatrixRule(clip_blocks if others_stepped else _step_blocks)

    def numbers(spec: ParamSpec, row: Fields, count: Array) -> dict[str, Any]:
        length = at(learning_rate, count) * step_lengths(spec).astype(row["norm"].dtype)
        return sphere_numbers(at(radius, count), spec, row, rms=False) | {"length": length}

    storage = _checks.ns_dtype(ns_dtype)
    constraint = Constraint(
        "spectral_sphere_retract",
        SphereState,
        lambda spec: hidden if spec.hidden else others,
        numbers,
        ns_dtype=storage,
        rate=learning_rate,
        scales_up=given_a_radius(radius),
    ).transformation()

    def update(updates: Arrays, state: Any, model: Model) -> tuple[Arrays, Any]:
        """Gives the unconstrained leaves their steps too, since the constraint passes them by."""
        rate = at(learning_rate, state.count)
        free = (spec for spec in model.specs if spec.trained and not spec.constrained)
        found = run_jobs([steepest_job(s, updates[s.path], rate, steps) for s in free], storage)
        return constraint.update(updates | {p: x["update"] for p, x in found.items()}, state, model)

    return constraint if others_stepped else FlatTransformation(constraint.init, update)


def spectral_sphere_retract(
    learning_rate: optax.ScalarOrSchedule,
    radius: Radius = None,
    *,
    solver: Solver = "subspace",
    estimator: Estimator = "krylov",
    ns_steps: int | None = None,
    ns_dtype: DTypeLike | None = None,
    layout: LayoutLike = None,
) -> Transformation:
    """Steps each hidden matrix along the sphere `‖W‖₂ = radius × unit`, then rescales it onto it.

    Other roles take their own steepest step and are clipped. It goes last, after momentum and
    `optax.scale_by_learning_rate`. It reads only its input's direction, and sets the length itself.

    Args:
      learning_rate: the step's spectral norm in units, whatever the radius.
      radius: the norm in units, a schedule, or "initial" for each parameter's norm at `init`.
        None is 2, or that norm where it is larger. With either of those two, a matrix inside the
        sphere takes plain steps until it gets there. With a number it lands there at once.
      solver: "subspace" finds the tangent direction with one full-size msign. "bisection" is the
        paper's search, with about ten. "none" is MuonSphere, whose step is not tangent.
      estimator: "krylov" or "power", the warm-started search for the top singular vectors.
      ns_steps: Newton-Schulz steps of each msign. None is 5.
      ns_dtype: the storage type of the iterations, as for `msign`.
      layout: a `Layout`, or a dict of `Rule`s by path pattern.

    Example:
      >>> import jax.numpy as jnp, optax, optax_mup as mup
      >>> tx = optax.chain(optax.scale_by_learning_rate(0.1), mup.spectral_sphere_retract(0.1, 2.0))
      >>> params = {"w": jnp.diag(jnp.array([2.0, 1.0]))}
      >>> updates, _ = tx.update({"w": jnp.eye(2)}, tx.init(params), params)
      >>> print(jnp.diag(params["w"] + updates["w"]).round(2))
      [2.  0.9]
    """
    rule = sphere(
        learning_rate, radius, solver, estimator, ns_steps, ns_dtype, others_stepped=False
    )
    return on_trees(rule, as_layout(layout), by_params=True)
