"""QK-clip: shrinks the query of each attention head whose logits have passed a cap."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from optax_mup import _checks
from optax_mup._engine import along, spread
from optax_mup._linalg.products import working_dtype
from optax_mup._rules import rounding
from optax_mup._rules.flat import FlatTransformation, Model, Transformation, on_trees
from optax_mup._spec import LayoutLike, ParamSpec, as_layout
from optax_mup._spec.param import piece_labels
from optax_mup._trees import Arrays


def _fused_query(spec: ParamSpec, listed: Sequence[ParamSpec]) -> np.ndarray:
    """Which outputs are the query's. A bias has no pieces, so it takes those of its matrix."""
    for owner in [spec] if spec.hidden else listed:
        if len(owner.out_sizes) == 3 and sum(owner.out_sizes) == sum(spec.out_sizes):
            return piece_labels(owner.out_sizes, owner.interleave) == 0
    raise ValueError(
        f"`fused=True`, but the layout does not cut {spec.path!r} into a query, a key and a value. "
        "Pass the layout from `mup.infer_layout`, or `split_out=3`. List a bias with its matrix."
    )


def _head_of_each_output(spec: ParamSpec, heads: int, query: np.ndarray) -> np.ndarray:
    """The head of each entry of the leaf. A fused matrix's keys and values get -1."""
    if query.sum() % heads:
        raise ValueError(
            f"`max_logits` has {heads} heads for {spec.path!r}, which do not divide its "
            f"{query.sum()} query features. Reduce the logits over every axis but the heads."
        )
    labels = np.where(query, (np.cumsum(query) - 1) // (query.sum() // heads), -1)
    return along(spec.shape, spec.out_axes, labels)


def _cut(spec: ParamSpec, largest: Array, cap: ArrayLike, query: np.ndarray) -> Array:
    """The share that each entry of the weight loses."""
    if largest.shape[:-1] != spec.stack_shape or not largest.ndim:
        raise ValueError(
            f"`max_logits` has the shape {largest.shape} for {spec.path!r}. It needs the stack "
            f"axes, {spec.stack_shape}, and then one number for each head."
        )
    labels = _head_of_each_output(spec, largest.shape[-1], query)
    return spread(spec, 1 - jnp.divide(cap, jnp.maximum(largest, cap)), labels)


def qk_clip(
    cap: ArrayLike = 100.0, *, fused: bool = False, layout: LayoutLike = None
) -> Transformation:
    """Scales each head's query weights by `cap / its largest logit`, if that is below 1.

    It goes after the whole optimizer. It only shrinks, so a bound still holds, though a sphere is
    left. `update` needs `max_logits={path of a query: largest logit of each head}`, from the step's
    forward pass. Scanned layers come first in that array. If a query has a bias, list
    that too. Keys are left alone, so heads may share them.

    Args:
      cap: the largest logit to allow, as the softmax sees it.
      fused: whether the listed matrices also hold keys and values. The query is the first piece.
      layout: a `Layout`, or a dict of `Rule`s by path pattern.

    Example:
      >>> import jax.numpy as jnp, optax_mup as mup
      >>> params, tx = {"kernel": jnp.ones((3, 4))}, mup.qk_clip(100.0)
      >>> steps, logits = {"kernel": jnp.zeros((3, 4))}, {"kernel": jnp.array([30.0, 400.0])}
      >>> updates, _ = tx.update(steps, tx.init(params), params, max_logits=logits)
      >>> print((params["kernel"] + updates["kernel"])[0])
      [1.   1.   0.25 0.25]
    """
    _checks.positive("cap", cap)

    def update(updates: Arrays, state: Any, model: Model) -> tuple[Arrays, Any]:
        if not isinstance(given := model.extra.get("max_logits"), Mapping):
            raise ValueError(
                "`qk_clip` needs each head's largest logit: call `update(grads, state, params, "
                "max_logits={path of the query: array})`."
            )
        specs, new = {spec.path: spec for spec in model.specs}, dict(updates)
        _checks.keys("`max_logits`", given, list(specs))
        listed = [specs[path] for path in given]
        for path, spec in ((spec.path, spec) for spec in listed if spec.trained):
            query = _fused_query(spec, listed) if fused else np.ones(sum(spec.out_sizes), bool)
            largest = jnp.asarray(given[path])
            cut = _cut(spec, largest.astype(working_dtype(largest.dtype)), cap, query)
            step = {path: updates[path] - cut * (model.weight(path, "qk_clip") + updates[path])}
            # The rounding needs a number that differs at each step, which the largest logit does.
            seed = lax.bitcast_convert_type(jnp.max(largest).astype(jnp.float32), jnp.uint32)
            step = rounding.rounded(step, model.halves, seed, rounding.CONSTRAINT)
            new[path] = step[path].astype(updates[path].dtype)
        return new, state

    return on_trees(FlatTransformation(lambda _: optax.EmptyState(), update), as_layout(layout))
