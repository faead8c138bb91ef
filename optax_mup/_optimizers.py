"""Optimizers for whole models. Each is only a chain: average, size, decay, rate, constraint."""

import dataclasses
import functools
from typing import Any, Literal, get_args

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from optax_mup import _checks
from optax_mup._checks import Radius
from optax_mup._linalg.tangent import Solver
from optax_mup._rules import shrinking
from optax_mup._rules.flat import (
    FlatTransformation,
    Selector,
    Transformation,
    at,
    chain,
    every,
    from_optax,
    none,
    not_hidden,
    on_trees,
    with_specs,
)
from optax_mup._rules.hyperball import hyperball_step
from optax_mup._rules.momentum import average
from optax_mup._rules.post_clip import clip_at, post_clip
from optax_mup._rules.pre_decay import check_decay, pre_decay
from optax_mup._rules.relative import check_growth, room_to_grow, scale_by_first_norm
from optax_mup._rules.renormalize import rescale
from optax_mup._rules.rounding import is_half
from optax_mup._rules.shrinking import Method, Shrinking
from optax_mup._rules.sphere import sphere
from optax_mup._rules.steepest import scale_to_units
from optax_mup._rules.weight_decay import add_weight_decay
from optax_mup._spec import LayoutLike, ParamSpec, as_layout

Others = Literal["adam", "steepest"]
Constraint = Literal["post_clip", "pre_decay"]
Variant = Literal["mup", "published"]

# Gradients shrink as a muP model widens, and Optax's 1e-8 would start to damp them.
_ADAM_EPS = 1e-12


def _as_decay(radius: Any) -> Any:
    if callable(radius):
        return lambda count: 1 / at(radius, count)
    return radius if isinstance(radius, str | None) else 1 / radius


def _was_narrowed(number: Any) -> bool:
    return isinstance(number, Array) and is_half(number)


def _adam(b1: Any, b2: Any, eps: Any, mu_dtype: Any) -> optax.GradientTransformation:
    """`inject_hyperparams` casts numbers to the params' type, where 0.999 may be 1 and `eps` 0."""

    def below_1(beta: Any) -> Any:
        if not _was_narrowed(beta):
            return beta
        return jnp.minimum(beta.astype(jnp.float32), 1 - float(jnp.finfo(beta.dtype).eps) / 8)

    if _was_narrowed(eps):
        eps = jnp.where(eps == 0, _ADAM_EPS, eps.astype(jnp.float32))
    return optax.scale_by_adam(below_1(b1), below_1(b2), eps, mu_dtype=mu_dtype)


def descend(
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: optax.ScalarOrSchedule,
    mask: Any,
    decayed: Selector,
    alone: bool,
) -> list[FlatTransformation]:
    check_decay(learning_rate, weight_decay)
    decay = add_weight_decay(weight_decay, mask, decayed, alone)
    return [decay, from_optax(optax.scale_by_learning_rate(learning_rate))]


def averages(
    momentum: optax.ScalarOrSchedule,
    nesterov: bool,
    adam_b1: ArrayLike,
    adam_b2: ArrayLike,
    mu_dtype: DTypeLike | None,
    uses_adam: Selector,
) -> FlatTransformation:
    """Adam's moments for the leaves that `uses_adam` selects, and momentum for the rest."""
    _checks.fraction("momentum", momentum, scheduled=True)
    _checks.fraction("adam_b1", adam_b1)
    _checks.fraction("adam_b2", adam_b2)

    def trace(count: Any, finite: Any) -> optax.GradientTransformation:
        decay = at(momentum, count)
        # A step that is skipped has a gradient of zeros, so a factor of 1 leaves the momentum.
        decay = decay if finite is True else jnp.where(finite, decay, 1.0)
        return optax.trace(decay, nesterov, mu_dtype)

    return average(
        uses_adam, momentum=trace, adam=lambda *_: _adam(adam_b1, adam_b2, _ADAM_EPS, mu_dtype)
    )


def _uses_adam(others: Others) -> Selector:
    _checks.choice("others", others, get_args(Others))
    return not_hidden if others == "adam" else none


def muon(
    learning_rate: optax.ScalarOrSchedule,
    *,
    constraint: Constraint | None = None,
    radius: Radius = None,
    method: Method = "matmul",
    k: int | None = None,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Any = None,
    momentum: optax.ScalarOrSchedule = 0.9,
    nesterov: bool = True,
    others: Others = "adam",
    adam_b1: ArrayLike = 0.9,
    adam_b2: ArrayLike = 0.95,
    ns_steps: int | None = None,
    ns_dtype: DTypeLike | None = None,
    mu_dtype: DTypeLike | None = None,
    layout: LayoutLike = None,
) -> Transformation:
    """Muon in muP units, with or without a bound on the weights.

    Args:
      learning_rate: the spectral norm of a step in units, as a number or schedule.
      constraint: None, "post_clip" or "pre_decay". Adam's steps are not bounded, so under pre
        decay the leaves that take them are clipped instead.
      radius: the constraint's bound in units, a schedule, or "initial" for each parameter's norm at
        `init`. None is 2, or that norm where it is larger.
      method: how the constraint shrinks a matrix, as for `spectral_post_clip`.
      k: the number of singular values that the method "top_k" acts on.
      weight_decay: ordinary decay, as in Optax.
      mask: where `weight_decay` applies: a tree of booleans, or a function from params to one.
      momentum: decay rate of the gradients' running sum, as a number or schedule.
      nesterov: whether that momentum looks ahead. The Adam side never does.
      others: how embeddings, heads, gains and biases step. "adam" is muP-scaled Adam, and
        "steepest" is steepest descent on the momentum in each role's own norm.
      adam_b1: decay rate of Adam's first moment.
      adam_b2: decay rate of Adam's second moment.
      ns_steps: Newton-Schulz steps. None is 5.
      ns_dtype: the storage type of the iterations, as for `msign`. None is a half type on a GPU or
        TPU, and float32 on a CPU. The params and the state keep their own types.
      mu_dtype: dtype of the first moments. None is float32, or float64 for float64 params.
      layout: a `Layout`, or a dict of `Rule`s by path pattern.
    """
    _checks.choice("constraint", constraint, (None, *get_args(Constraint)))
    if constraint is None and (radius is not None or method != "matmul"):
        given = "method" if radius is None else "radius"
        raise ValueError(f"`{given}` needs a `constraint`: pass 'post_clip' or 'pre_decay' too.")
    _checks.radius(radius)
    adam, how = _uses_adam(others), shrinking.checked(method, k, "krylov", None, ns_dtype)
    rules = [
        averages(momentum, nesterov, adam_b1, adam_b2, mu_dtype, adam),
        scale_to_units(ns_steps, ns_dtype, every, adam),
        *descend(learning_rate, weight_decay, mask, every, alone=constraint is None),
    ]
    if constraint == "post_clip":
        rules.append(post_clip(radius, how))
    if constraint == "pre_decay":
        rules.append(pre_decay(learning_rate, _as_decay(radius), how, lambda spec: not adam(spec)))
        rules.append(post_clip(radius, Shrinking(ns_dtype=how.ns_dtype), adam))
    return on_trees(chain(*rules), as_layout(layout))


def sso(
    learning_rate: optax.ScalarOrSchedule,
    *,
    radius: Radius = None,
    solver: Solver = "subspace",
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Any = None,
    momentum: optax.ScalarOrSchedule = 0.9,
    nesterov: bool = True,
    others: Others = "adam",
    adam_b1: ArrayLike = 0.9,
    adam_b2: ArrayLike = 0.95,
    ns_steps: int | None = None,
    ns_dtype: DTypeLike | None = None,
    mu_dtype: DTypeLike | None = None,
    layout: LayoutLike = None,
) -> Transformation:
    """The Spectral Sphere Optimizer: hidden matrices stay at `radius` units, and the rest within.

    `radius` and `solver` are those of `spectral_sphere_retract`, and the rest are those of `muon`.
    `weight_decay` acts only on the other roles, since the sphere would undo it on hidden matrices.

    Example:
      >>> import jax, jax.numpy as jnp, optax, optax_mup as mup
      >>> params = mup.initialize(jax.random.key(0), {"w": jnp.zeros((8, 8))}, radius=2.0)
      >>> tx = mup.sso(0.05, radius=2.0)
      >>> updates, state = tx.update({"w": jnp.ones((8, 8))}, tx.init(params), params)
      >>> print(f"{mup.norm_report(optax.apply_updates(params, updates), state).worst:.3f}")
      1.000
    """
    adam = _uses_adam(others)
    rules = chain(
        averages(momentum, nesterov, adam_b1, adam_b2, mu_dtype, adam),
        # The sphere takes the sign of its own matrices, once it has made them tangent.
        scale_to_units(ns_steps, ns_dtype, lambda x: not (x.hidden and x.constrained), adam),
        *descend(learning_rate, weight_decay, mask, not_hidden, alone=False),
        sphere(learning_rate, radius, solver, "krylov", ns_steps, ns_dtype, others_stepped=True),
    )
    return on_trees(rules, as_layout(layout))


def muon_sphere(
    learning_rate: optax.ScalarOrSchedule,
    *,
    radius: Radius = None,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Any = None,
    momentum: optax.ScalarOrSchedule = 0.9,
    nesterov: bool = True,
    others: Others = "adam",
    adam_b1: ArrayLike = 0.9,
    adam_b2: ArrayLike = 0.95,
    ns_steps: int | None = None,
    ns_dtype: DTypeLike | None = None,
    mu_dtype: DTypeLike | None = None,
    layout: LayoutLike = None,
) -> Transformation:
    """Muon's step, then a rescaling onto the sphere: `sso` without the tangent condition."""
    return sso(
        learning_rate,
        solver="none",
        radius=radius,
        weight_decay=weight_decay,
        mask=mask,
        momentum=momentum,
        nesterov=nesterov,
        others=others,
        adam_b1=adam_b1,
        adam_b2=adam_b2,
        ns_steps=ns_steps,
        ns_dtype=ns_dtype,
        mu_dtype=mu_dtype,
        layout=layout,
    )


def hyperball(
    learning_rate: optax.ScalarOrSchedule,
    *,
    radius: Radius = "initial",
    variant: Variant = "mup",
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Any = None,
    momentum: optax.ScalarOrSchedule = 0.9,
    nesterov: bool = True,
    others: Others = "adam",
    adam_b1: ArrayLike = 0.9,
    adam_b2: ArrayLike = 0.95,
    ns_steps: int | None = None,
    ns_dtype: DTypeLike | None = None,
    mu_dtype: DTypeLike | None = None,
    layout: LayoutLike = None,
) -> Transformation:
    """Muon's step, then a rescaling to a fixed RMS norm. The other arguments are those of `sso`.

    Spectral norms are not bounded: they can grow as far as the RMS norm allows.

    Args:
      variant: with "mup", a step is `learning_rate` units long and the other roles are clipped.
        "published" takes the rates of the paper: a step's Frobenius norm is `learning_rate` times
        the matrix's own, and the other roles take plain AdamW steps, with no muP factor or bound.
    """
    _checks.choice("variant", variant, get_args(Variant))
    adam = _uses_adam(others)
    steps = [
        averages(momentum, nesterov, adam_b1, adam_b2, mu_dtype, adam),
        scale_to_units(ns_steps, ns_dtype, every, adam),
        *descend(learning_rate, weight_decay, mask, not_hidden, alone=False),
    ]
    if variant == "mup":
        return on_trees(chain(*steps, rescale(radius, "rms")), as_layout(layout))
    _checks.radius(radius)
    if others != "adam":
        raise ValueError("The published Hyperball gives the other roles Adam. Leave out `others`.")
    rules = chain(*steps, hyperball_step(learning_rate, radius))
    return on_trees(with_specs(_plain_adam, rules), as_layout(layout))


def _plain_adam(spec: ParamSpec) -> ParamSpec:
    """With the scale that cancels muP's factor on Adam."""
    return spec if spec.hidden else dataclasses.replace(spec, scale=spec.pieces[0].fan_in)


def fine_tune(
    learning_rate: optax.ScalarOrSchedule,
    *,
    growth: ArrayLike = 1.25,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Any = None,
    momentum: optax.ScalarOrSchedule = 0.9,
    nesterov: bool = True,
    adam_b1: ArrayLike = 0.9,
    adam_b2: ArrayLike = 0.95,
    ns_steps: int | None = None,
    ns_dtype: DTypeLike | None = None,
    mu_dtype: DTypeLike | None = None,
    layout: LayoutLike = None,
) -> Transformation:
    """Muon and Adam for pretrained weights, with steps and bounds relative to each one's own norm.

    Norms are measured at `init`, so call it on the checkpoint, and skip `mup.initialize`. A norm
    counts as at least 0.01 units. That of a head or of zeros counts as at least 1, so that new
    layers can learn. A new head has much further to go than the rest, so give its rule an
    `lr_multiplier` of some hundreds. The other arguments are those of `muon`.

    Args:
      learning_rate: a step's norm as a share of the parameter's first norm. Try 0.001.
      growth: each parameter is clipped at this many times its first norm, or at 2 units if that is
        more. A rule's `radius` replaces both.

    Example:
      >>> import jax.numpy as jnp, optax_mup as mup
      >>> params, tx = {"gain": jnp.full(2, 50.0), "bias": jnp.full(2, 0.1)}, mup.fine_tune(0.01)
      >>> updates, _ = tx.update(params, tx.init(params), params)
      >>> print(*(f"{updates[name][0] / params[name][0]:.3f}" for name in params))
      -0.010 -0.010
    """
    check_growth(growth)
    how = Shrinking(ns_dtype=_checks.ns_dtype(ns_dtype))
    rules = chain(
        averages(momentum, nesterov, adam_b1, adam_b2, mu_dtype, not_hidden),
        scale_to_units(ns_steps, ns_dtype, every, not_hidden),
        scale_by_first_norm(),
        *descend(learning_rate, weight_decay, mask, every, alone=False),
        clip_at(functools.partial(room_to_grow, growth), how),
    )
    return on_trees(rules, as_layout(layout))


def adamw(
    learning_rate: optax.ScalarOrSchedule,
    *,
    b1: optax.ScalarOrSchedule = 0.9,
    b2: ArrayLike = 0.95,
    eps: ArrayLike = _ADAM_EPS,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Any = None,
    mu_dtype: DTypeLike | None = None,
    layout: LayoutLike = None,
) -> Transformation:
    """AdamW in muP: each step is multiplied by `scale / fan_in`, and the decay is not.

    A hidden matrix's rate is `learning_rate / fan_in`, so good values are far above those of
    `optax.adamw`. The arguments are Optax's, and `layout` is that of `muon`. `b1` may be a
    schedule, and the bias correction then uses its current value.
    """
    _checks.fraction("b1", b1, scheduled=True)
    _checks.fraction("b2", b2)
    if not _was_narrowed(eps):
        _checks.positive("eps", eps)
    moments = average(every, adam=lambda count, _: _adam(at(b1, count), b2, eps, mu_dtype))
    down = descend(learning_rate, weight_decay, mask, every, alone=True)
    rules = chain(moments, scale_to_units(None, None, none, adam=every), *down)
    return on_trees(rules, as_layout(layout))
