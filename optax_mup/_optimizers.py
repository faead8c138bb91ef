"""Optimizers for whole models. Each is only a chain: average, size, decay, rate, constraint."""

from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from optax_mup import _checks
from optax_mup._checks import Radius
from optax_mup._spec.param import DEFAULT_RADIUS, Leaf
from optax_mup._spec.resolve import resolve
from optax_mup._spec.rules import Layout, LayoutLike, as_layout
from optax_mup._trees import flatten
from optax_mup._linalg.products import working_dtype
from optax_mup._linalg.tangent import Solver
from optax_mup._rules.constraint import Link, Selector, every
from optax_mup._rules.momentum import drop_idle
from optax_mup._rules.post_clip import post_clip
from optax_mup._rules.pre_decay import check_decay, pre_decay
from optax_mup._rules.renormalize import renormalize
from optax_mup._rules.shrinking import Shrinking
from optax_mup._rules.sphere import sphere
from optax_mup._rules.steepest import scale_to_units
from optax_mup._rules.weight_decay import add_weight_decay

Others = Literal["adam", "steepest"]
Constraint = Literal["post_clip", "pre_decay"]

# Gradients shrink as a muP model widens, and Optax's 1e-8 would start to damp them.
_ADAM_EPS = 1e-12


def _other(leaf: Leaf) -> bool:
    return not leaf.hidden


def _adam(b1: ArrayLike, b2: ArrayLike, eps: ArrayLike, mu_dtype: DTypeLike | None) -> Any:
    return optax.scale_by_adam(b1, b2, eps, mu_dtype=mu_dtype)


def _average(transforms: dict[Any, Any], adam: Selector, layout: Layout) -> Link:
    """Momentum or Adam's moments for each leaf, and no state for frozen ones."""

    def label(leaf: Leaf) -> str:
        return "frozen" if leaf.frozen else "adam" if adam(leaf) else "momentum"

    def labels(tree: Any) -> Any:
        flat = flatten(tree)
        return flat.mirror({leaf.path: label(leaf) for leaf in resolve(flat, layout)})

    average = optax.partition({**transforms, "frozen": optax.identity()}, labels)

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None, **extra: Any
    ) -> tuple[optax.Updates, optax.OptState]:
        if "momentum" in transforms:
            inner = state.inner_states
            old, count = inner["momentum"].inner_state.trace, inner["adam"].inner_state.count
            new = drop_idle(old, updates, resolve(flatten(updates), layout), count)
            momentum = optax.MaskedState(optax.TraceState(new))
            state = state._replace(inner_states={**inner, "momentum": momentum})
        return average.update(updates, state, params, **extra)

    return Link(average.init, update)


def _in_working_precision(*links: Any) -> Link:
    """A chain whose state and arithmetic are at least float32, and whose updates fit the params."""
    chain = optax.chain(*links)

    def widen(x: Any, like: Any) -> Any:
        floating = hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)
        return x.astype(working_dtype(like.dtype)) if floating else x

    def init(params: optax.Params) -> optax.OptState:
        return chain.init(jax.tree.map(widen, params, params))

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None, **extra: Any
    ) -> tuple[optax.Updates, optax.OptState]:
        grads = flatten(updates)
        like = grads.arrays if params is None else flatten(params).arrays
        wide = grads.replace({path: widen(x, like[path]) for path, x in grads.arrays.items()})
        updates, state = chain.update(wide, state, params, **extra)
        steps = flatten(updates).arrays
        return grads.replace({p: x.astype(like[p].dtype) for p, x in steps.items()}), state

    return Link(init, update)


def _direction(
    momentum: ArrayLike,
    nesterov: bool,
    others: Others,
    adam_b1: ArrayLike,
    adam_b2: ArrayLike,
    ns_steps: int | None,
    ns_dtype: DTypeLike | None,
    mu_dtype: DTypeLike | None,
    layout: Layout,
    steepest: Selector = every,
) -> list[Link]:
    """From gradients to directions one unit long. Only `steepest` leaves have their sign taken."""
    _checks.choice("others", others, get_args(Others))
    for name, value in (("momentum", momentum), ("adam_b1", adam_b1), ("adam_b2", adam_b2)):
        _checks.fraction(name, value)
    transforms = {
        "momentum": optax.trace(momentum, nesterov, mu_dtype),
        "adam": _adam(adam_b1, adam_b2, _ADAM_EPS, mu_dtype),
    }

    def adam(leaf: Leaf) -> bool:
        return others == "adam" and not leaf.hidden

    return [
        _average(transforms, adam, layout),
        scale_to_units(ns_steps, ns_dtype, layout, steepest, adam),
    ]


def _descend(
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: optax.ScalarOrSchedule,
    mask: Any,
    layout: Layout,
    decayed: Selector,
    alone: bool = False,
) -> list[Any]:
    check_decay(learning_rate, weight_decay)
    decay = add_weight_decay(weight_decay, mask, layout, decayed, alone)
    return [decay, optax.scale_by_learning_rate(learning_rate)]


def muon(
    learning_rate: optax.ScalarOrSchedule,
    *,
    constraint: Constraint | None = None,
    radius: Radius | None = None,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Any = None,
    momentum: ArrayLike = 0.9,
    nesterov: bool = True,
    others: Others = "adam",
    adam_b1: ArrayLike = 0.9,
    adam_b2: ArrayLike = 0.95,
    ns_steps: int | None = None,
    ns_dtype: DTypeLike | None = None,
    mu_dtype: DTypeLike | None = None,
    layout: LayoutLike = None,
) -> Link:
    """Muon in muP units, with or without a bound on the weights.

    Args:
      learning_rate: the spectral norm of a step in units, as a number or schedule.
      constraint: None, "post_clip" or "pre_decay". Adam's steps are not bounded, so under pre
        decay the leaves that take them are clipped instead.
      radius: the constraint's bound in units, or "initial". None is the library's default.
      weight_decay: ordinary decay, as in Optax.
      mask: where `weight_decay` applies: a tree of booleans, or a function from params to one.
      momentum: decay rate of the gradients' running sum.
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
    if constraint is None and radius is not None:
        raise ValueError("`radius` needs a `constraint`: pass 'post_clip' or 'pre_decay' too.")
    radius = DEFAULT_RADIUS if radius is None else radius
    _checks.radius(radius)
    layout = as_layout(layout)
    links = _direction(
        momentum, nesterov, others, adam_b1, adam_b2, ns_steps, ns_dtype, mu_dtype, layout
    )
    links += _descend(learning_rate, weight_decay, mask, layout, every, alone=constraint is None)
    how = Shrinking(ns_dtype=_checks.ns_dtype(ns_dtype))
    if constraint == "post_clip":
        links.append(post_clip(radius, how, layout))
    if constraint == "pre_decay":

        def clipped(leaf: Leaf) -> bool:
            return others == "adam" and not leaf.hidden

        decay: Any = radius if isinstance(radius, str) else 1 / radius
        links += [
            pre_decay(learning_rate, decay, how, layout, lambda leaf: not clipped(leaf)),
            post_clip(radius, how, layout, clipped),
        ]
    return _in_working_precision(*links)


def sso(
    learning_rate: optax.ScalarOrSchedule,
    *,
    radius: Radius = DEFAULT_RADIUS,
    solver: Solver = "subspace",
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Any = None,
    momentum: ArrayLike = 0.9,
    nesterov: bool = True,
    others: Others = "adam",
    adam_b1: ArrayLike = 0.9,
    adam_b2: ArrayLike = 0.95,
    ns_steps: int | None = None,
    ns_dtype: DTypeLike | None = None,
    mu_dtype: DTypeLike | None = None,
    layout: LayoutLike = None,
) -> Link:
    """The Spectral Sphere Optimizer: hidden matrices stay at `radius` units, and the rest within.

    `solver` is that of `spectral_sphere_retract`, and the other arguments are those of `muon`.
    `weight_decay` acts only on the other roles, since the sphere would undo it on hidden matrices.

    Example:
      >>> import jax, jax.numpy as jnp, optax, optax_mup as mup
      >>> params = mup.initialize(jax.random.key(0), {"w": jnp.zeros((8, 8))}, radius=2.0)
      >>> tx = mup.sso(0.05, radius=2.0)
      >>> updates, state = tx.update({"w": jnp.ones((8, 8))}, tx.init(params), params)
      >>> print(f"{mup.norm_report(optax.apply_updates(params, updates), state).worst:.3f}")
      1.000
    """
    layout = as_layout(layout)

    def off_sphere(leaf: Leaf) -> bool:
        return not (leaf.hidden and leaf.constrained)

    return _in_working_precision(
        *_direction(
            momentum,
            nesterov,
            others,
            adam_b1,
            adam_b2,
            ns_steps,
            ns_dtype,
            mu_dtype,
            layout,
            off_sphere,
        ),
        *_descend(learning_rate, weight_decay, mask, layout, _other),
        sphere(
            learning_rate, radius, solver, "krylov", ns_steps, ns_dtype, layout, others_stepped=True
        ),
    )


def muon_sphere(
    learning_rate: optax.ScalarOrSchedule,
    *,
    radius: Radius = DEFAULT_RADIUS,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Any = None,
    momentum: ArrayLike = 0.9,
    nesterov: bool = True,
    others: Others = "adam",
    adam_b1: ArrayLike = 0.9,
    adam_b2: ArrayLike = 0.95,
    ns_steps: int | None = None,
    ns_dtype: DTypeLike | None = None,
    mu_dtype: DTypeLike | None = None,
    layout: LayoutLike = None,
) -> Link:
    """Muon's step, then a rescaling onto the sphere: `sso` without the tangent condition."""
    return sso(**locals(), solver="none")


def hyperball(
    learning_rate: optax.ScalarOrSchedule,
    *,
    radius: Radius = "initial",
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Any = None,
    momentum: ArrayLike = 0.9,
    nesterov: bool = True,
    others: Others = "adam",
    adam_b1: ArrayLike = 0.9,
    adam_b2: ArrayLike = 0.95,
    ns_steps: int | None = None,
    ns_dtype: DTypeLike | None = None,
    mu_dtype: DTypeLike | None = None,
    layout: LayoutLike = None,
) -> Link:
    """Muon's step, then a rescaling to a fixed RMS norm. The arguments are those of `sso`.

    Spectral norms are not bounded: they can grow as far as the RMS norm allows.
    """
    layout = as_layout(layout)
    return _in_working_precision(
        *_direction(
            momentum, nesterov, others, adam_b1, adam_b2, ns_steps, ns_dtype, mu_dtype, layout
        ),
        *_descend(learning_rate, weight_decay, mask, layout, _other),
        renormalize(radius, norm="rms", layout=layout),
    )


def adamw(
    learning_rate: optax.ScalarOrSchedule,
    *,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.95,
    eps: ArrayLike = _ADAM_EPS,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Any = None,
    mu_dtype: DTypeLike | None = None,
    layout: LayoutLike = None,
) -> Link:
    """AdamW in muP: each step is multiplied by `scale / fan_in`, and the decay is not.

    A hidden matrix's rate is `learning_rate / fan_in`, so good values are far above those of
    `optax.adamw`. The arguments are Optax's, and `layout` is that of `muon`.
    """
    _checks.fraction("b1", b1)
    _checks.fraction("b2", b2)
    _checks.positive("eps", eps)
    layout = as_layout(layout)
    return _in_working_precision(
        _average({"adam": _adam(b1, b2, eps, mu_dtype)}, every, layout),
        scale_to_units(None, None, layout, every, adam=every),
        *_descend(learning_rate, weight_decay, mask, layout, every, alone=True),
    )
