"""Shrinks the query and key of each head whose weights would allow too large a logit."""

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from optax_mup import _checks
from optax_mup._engine import sharding
from optax_mup._linalg.products import working_dtype
from optax_mup._linalg.seldom import only_if
from optax_mup._linalg.workarounds import false_after, zeros_if
from optax_mup._rules import rounding
from optax_mup._rules.constraint import LABEL
from optax_mup._rules.flat import FlatTransformation, Model, Transformation, on_trees
from optax_mup._rules.logits import ceilings, in_groups
from optax_mup._spec import Layout, LayoutLike, ParamSpec, as_layout
from optax_mup._spec.heads import Heads, Side, Window
from optax_mup._tables import some
from optax_mup._trees import Arrays

MaxLogit: TypeAlias = ArrayLike | Literal["auto"]
NAME = "logit_ceiling"
# By path, a parameter's spec, and its place if `stacking.py` has put it into a stack.
_Places = dict[str, tuple[ParamSpec, int | None]]

# The default ceiling is the first, plus the second for each head. docs/results.md has the runs.
_BASE, _PER_HEAD = 40.0, 10.0
# No step starts from a head this far above its ceiling, unless the weights came from elsewhere.
_FAR = 1.1


def default_ceiling(heads: float) -> float:
    """`heads` is the number of entries of the norm before the query, over the head size.

    The worst input puts all of its length into one head, where a real one shares it out. So a fixed
    ceiling would leave each head less as a model gains heads, and stifle a wide one.
    """
    return _BASE + _PER_HEAD * heads


def _places(model: Model) -> _Places:
    found: dict[str, Any] = {spec.path: (spec, None) for spec in model.specs}
    for first, paths in model.stacks.items():
        found |= {path: (found[first][0], i) for i, path in enumerate(paths)}
    return found


def _can_shrink(side: Side, places: _Places) -> bool:
    specs = [places[window.path][0] for window in side.outer]
    return bool(specs) and specs[0].constrained and all(spec.trained for spec in specs)


def _visible(layout: Layout, places: _Places) -> list[Heads]:
    """Under `optax.partition` an optimizer sees only some parameters."""
    proved = (heads for heads in layout.attention or () if heads.sides)
    return [heads for heads in proved if all(x.path in places for x in heads.windows)]


def _per_head(side: Side, x: Array, reduce: Any, empty: float) -> Array:
    """From a number for each set of logits to one for each of the side's own heads."""
    uses = np.equal.outer(side.heads, np.arange(max(side.heads) + 1))
    return reduce(jnp.where(uses, x[..., None], empty), -2)


def _factors(heads: Heads, able: Sequence[bool], share: Array) -> tuple[Array, Array]:
    """For the query and the key, so that their product is at most `share` for all logits."""
    query, key = heads.sides
    if not able[0]:
        return share, _per_head(key, share, jnp.min, 1)
    # The two shrink alike. But a shared key spares those of its queries that are within bounds.
    for_key = _per_head(key, jnp.sqrt(share) if able[1] else jnp.ones_like(share), jnp.max, 0)
    rest = jnp.where(share < 1, share / for_key[..., np.array(key.heads)], 1)
    return _per_head(query, rest, jnp.min, 1), for_key


def _to_shrink(heads: Heads, share: Array, places: _Places) -> Iterator[tuple[Window, Array]]:
    able = [_can_shrink(side, places) for side in heads.sides]
    for side, can, factor in zip(heads.sides, able, _factors(heads, able, share), strict=True):
        if can:
            yield from ((window, factor) for window in side.outer)


def _spread(window: Window, shape: tuple[int, ...], cut: Array) -> Array:
    """From a number for each layer and head to an array that broadcasts to the parameter."""
    layers, heads, inputs, features = window.dims
    others = {run.axis for run in (*layers, *heads, *features) if run.stride}
    summed = {run.axis for run in inputs} - others
    window = window._replace(
        starts=tuple(0 if axis in summed else x for axis, x in enumerate(window.starts)),
        dims=(layers, heads, tuple(run for run in inputs if run.axis not in summed), features),
    )
    zeros = jnp.zeros([1 if axis in summed else n for axis, n in enumerate(shape)], cut.dtype)
    cut = cut if layers else jnp.max(cut, 0, keepdims=True)
    cut = jnp.broadcast_to(cut[..., None, None], window.shape)
    return jnp.minimum(jax.linear_transpose(window.of, zeros)(cut)[0], 1)


def _limit(max_logit: MaxLogit, group: list[Heads], after: Array, before: Arrays) -> Array:
    if not isinstance(max_logit, str):
        return jnp.asarray(max_logit, after.dtype)
    query, key = group[0].sides
    default = default_ceiling(math.sqrt(query.inputs * key.inputs) / group[0].size)

    def keep_what_came(limit: Array) -> Array:
        # Unless the weights depend on the loop's carry, XLA measures them at every step.
        never, paths = false_after(limit.max()), [x.path for own in group for x in own.windows]
        came = ceilings(group, {path: zeros_if(never, before[path]) for path in paths})
        return jnp.where(came > _FAR * default, came, limit)

    far = jnp.any(after > _FAR * default)
    return only_if("logits", far, keep_what_came, jnp.full_like(after, default))


def under_ceiling(max_logit: MaxLogit, layout: Layout) -> FlatTransformation:
    """It has no state, and reads the specs as `stacking.py` leaves them."""
    if isinstance(max_logit, str | bool) and max_logit != "auto":
        raise ValueError(f'`max_logit` must be a positive number or "auto", got {max_logit!r}.')
    if not isinstance(max_logit, str):
        _checks.positive("max_logit", max_logit)

    def init(model: Model) -> optax.EmptyState:
        if not isinstance(max_logit, str):
            _require_held(layout, model)
        return optax.EmptyState()

    def update(updates: Arrays, state: Any, model: Model) -> tuple[Arrays, Any]:
        places, before, after = _places(model), {}, {}
        every = [
            x for x in _visible(layout, places) if any(_can_shrink(y, places) for y in x.sides)
        ]
        for path in dict.fromkeys(x.path for heads in every for x in heads.windows):
            spec, place = places[path]
            weight = model.weight(spec.path, NAME)
            weight = weight.astype(working_dtype(weight.dtype)) - spec.offset
            moved = weight + updates[spec.path] if spec.trained else weight
            before[path], after[path] = (x if place is None else x[place] for x in (weight, moved))

        # By path, the share that each entry loses, and the value that the model takes for 0.
        cuts, zeros, seed = {}, {}, jnp.uint32(0)
        mesh = sharding.mesh_of(after.values())
        for group in in_groups(every):
            found = ceilings(group, after)
            limit = _limit(max_logit, group, found, before)
            shares = jnp.where(found > limit, limit / found, 1)
            seed += lax.bitcast_convert_type(jnp.sum(found).astype(jnp.float32), jnp.uint32)
            for heads, share in zip(group, shares, strict=True):
                for window, factor in _to_shrink(heads, share, places):
                    cut = _spread(window, after[window.path].shape, 1 - factor)
                    cut = sharding.pin(cut, mesh) if mesh.auto_axes else cut
                    cuts[window.path] = jnp.maximum(cuts.get(window.path, 0), cut)
                    zeros[places[window.path][0].path] = -window.offset
        return updates | _shrunk(updates, cuts, zeros, seed, model), state

    return FlatTransformation(init, update)


def _shrunk(
    updates: Arrays, cuts: Arrays, zeros: dict[str, float], seed: Array, model: Model
) -> Arrays:
    new = {}
    for spec in (spec for spec in model.specs if spec.path in zeros):
        path = spec.path
        step = checkpoint_name(updates[path], f"{LABEL}{NAME}:before:{path}")
        if path in model.stacks:
            each = [cuts.get(own, jnp.zeros((1,) * (step.ndim - 1))) for own in model.stacks[path]]
            cuts = cuts | {path: jnp.stack(jnp.broadcast_arrays(*each))}
        moved = model.weights[path].astype(cuts[path].dtype) - spec.offset + step - zeros[path]
        # Rounding needs a number that differs at each step, which the ceilings do.
        cut = rounding.rounded(
            {path: step - cuts[path] * moved}, model.halves, seed, rounding.LOGITS
        )
        new[path] = checkpoint_name(cut[path].astype(step.dtype), f"{LABEL}{NAME}:after:{path}")
    return new


def _require_held(layout: Layout, model: Model) -> None:
    """A ceiling that the user has asked for must not go unheld in silence."""
    if layout.attention is None:
        raise ValueError(
            "`max_logit` needs to know which parameters make each query and key, and only the "
            "forward pass shows that. Pass a `layout` from `mup.prepare` or `mup.infer_layout`."
        )
    if not layout.attention:
        warnings.warn(
            "`max_logit` does nothing, since the layout shows no attention.", stacklevel=1
        )
    places, notes = _places(model), []
    visible = set(_visible(layout, places))
    for heads in (x for x in layout.attention if x.name not in model.tree.masked):
        if heads.unproved:
            notes.append(f"{heads.name!r} ({heads.unproved})")
        elif heads not in visible:
            notes.append(f"{heads.name!r} (another optimizer has some of its parameters)")
        elif not any(_can_shrink(side, places) for side in heads.sides):
            notes.append(f"{heads.name!r} (none of its parameters may be shrunk)")
    if notes:
        warnings.warn(
            f"`max_logit` cannot be held in the attention of {some(notes, 3)}. `mup.qk_clip` works "
            "there, from logits that the model returns.",
            stacklevel=1,
        )


def logit_ceiling(max_logit: MaxLogit = "auto", *, layout: LayoutLike) -> Transformation:
    """Keeps every attention logit within `max_logit` for any input, from the weights alone.

    It goes after the whole optimizer, and `recipe` has it built in. Where a head could pass the
    ceiling, its query and key shrink alike, or their gains do if they have norms of their own. So
    a bound still holds, though a sphere is left. It has no state. `norm_report` gives each head's
    ceiling, and names any attention for which none can be proved.

    Args:
      max_logit: the largest magnitude of the scaled `q·k`, before any mask or added bias. "auto"
        is `40 + 10 × width / head size`, or 50 where each head has a norm of its own. It leaves a
        head that is already well above that where it is, and only stops it from growing.
      layout: from `prepare` or `infer_layout`.

    Example:
      >>> import jax, jax.numpy as jnp, optax, optax_mup as mup
      >>> def attend(params, x):
      ...     x = jax.nn.standardize(x)
      ...     return jax.nn.softmax((x @ params["q"]) @ (x @ params["k"]).T) @ x @ params["out"]
      >>> params = {name: 5 * jnp.eye(8) for name in ("q", "k", "out")}
      >>> layout = mup.infer_layout(attend, params, jnp.ones((3, 8)), scales=False)
      >>> tx = optax.chain(optax.sgd(0.1), mup.logit_ceiling(20.0, layout=layout))
      >>> updates, _ = tx.update(params, tx.init(params), params)
      >>> report = mup.norm_report(optax.apply_updates(params, updates), layout=layout)
      >>> print(f"{report.logits['q'].max():.0f}")
      20
    """
    layout = as_layout(layout)
    rule = under_ceiling(max_logit, layout)

    def init(model: Model) -> optax.EmptyState:
        _require_held(layout, model)
        return optax.EmptyState()

    return on_trees(FlatTransformation(init, rule.update), layout)
