"""The optimizer that `prepare` builds for pretrained weights: `fine_tune`, with nothing to tune.

docs/results.md has the runs behind every constant here.
"""

from typing import Any

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from optax_mup import _checks
from optax_mup._engine import Fields
from optax_mup._optimizers import averages, descend
from optax_mup._recipe import decayed, rise_and_fall
from optax_mup._rules import norms
from optax_mup._rules.flat import Transformation, chain, every, not_hidden, on_trees
from optax_mup._rules.guard import guarded
from optax_mup._rules.post_clip import clip_at
from optax_mup._rules.pre_decay import check_decay
from optax_mup._rules.relative import check_growth, first_size, room_to_grow, scale_by_first_norm
from optax_mup._rules.shrinking import Shrinking
from optax_mup._rules.steepest import scale_to_units
from optax_mup._spec import Layout, ParamSpec, resolve
from optax_mup._spec.trace.forward import Forward
from optax_mup._tools.pretrained_sizes import depth, new_sizes

# The default peak rate is this at so many steps, goes as this power of them, and has this cap.
_RATE, _RATE_STEPS, _EXPONENT, _RATE_CAP = 0.002, 400, -0.4, 0.008
# The changes of all layers add up. So with more matrices in a row than this, which is two layers of
# a transformer, the pretrained weights' steps are shorter in proportion.
_SHALLOW = 8
# A new layer has much further to go than a pretrained one. It steps this many times as fast, and
# may grow to this many times the size that suits it.
_NEW_SPEED, _NEW_RADIUS = 16.0, 4.0
# Muon's step changes a matrix's entries by several times the rate, since its norm is set by its few
# largest singular values. A table's norm is that of one row, so it needs this factor to keep up.
_TABLE_SPEED = 4.0
_ADAM_B1, _ADAM_B2 = 0.9, 0.95


def default_rate(steps: int) -> float:
    return min(_RATE * (steps / _RATE_STEPS) ** _EXPONENT, _RATE_CAP)


def fine_tuning(
    steps: int,
    params: Any,
    layout: Layout,
    forward: Forward,
    /,
    *,
    learning_rate: optax.ScalarOrSchedule | None = None,
    growth: ArrayLike = 1.25,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    momentum: optax.ScalarOrSchedule = 0.9,
    max_grad_norm: ArrayLike | None = 1.0,
    ns_steps: int | None = None,
    ns_dtype: DTypeLike | None = None,
    mu_dtype: DTypeLike | None = None,
    **unknown: Any,
) -> tuple[Transformation, Layout]:
    """`fine_tune` with the recipe's schedule and guard, and with steps that suit any new layers.

    The sizes of those go into the state at `init`, as the first norms do, so a run that resumes
    keeps them.
    """
    if "radius" in unknown:
        raise ValueError(
            "`radius` is for a new model. With `pretrained=True` a weight may grow to `growth` "
            "times its first norm, so pass `growth`, or give single weights a `radius` in `rules`."
        )
    known = list(fine_tuning.__kwdefaults__ or ())
    _checks.keys("`prepare` with `pretrained=True`", unknown, known)
    steps = _checks.count("steps", steps)
    peak = default_rate(steps) if learning_rate is None else learning_rate
    check_decay(peak, weight_decay)
    check_growth(growth)
    rate = peak if callable(peak) else rise_and_fall(steps, peak)
    specs = list(resolve(params, layout=layout).values())
    new = new_sizes(forward, specs)
    share = _SHALLOW / max(depth(forward.graph, specs), _SHALLOW)

    def step_size(spec: ParamSpec, norm: Array) -> Array:
        size, speed = new.get(spec.path, 0), _TABLE_SPEED if spec.role == "embedding" else 1
        old = jnp.where(norm == 0, 1, share * speed * first_size(spec, norm))
        return jnp.where(size > 0, _NEW_SPEED * size, old).astype(norm.dtype)

    def bound(spec: ParamSpec, row: Fields, count: Array) -> Array:
        usual = room_to_grow(growth, spec, row, count)
        # Once `init` has set the bound, the row holds it.
        if spec.radius is not None or "bound" in row:
            return usual
        room = _NEW_RADIUS * new.get(spec.path, 0) * norms.unit(spec, rms=False)
        return jnp.maximum(usual, room)

    rules = chain(
        averages(momentum, True, _ADAM_B1, _ADAM_B2, mu_dtype, not_hidden),
        scale_to_units(ns_steps, ns_dtype, every, not_hidden),
        scale_by_first_norm(step_size),
        *descend(rate, weight_decay, None, decayed, alone=False),
        clip_at(bound, Shrinking(ns_dtype=_checks.ns_dtype(ns_dtype))),
    )
    return on_trees(guarded(max_grad_norm, rules), layout), layout
