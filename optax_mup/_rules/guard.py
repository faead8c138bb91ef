"""The recipe's guard: it clips a large gradient, and skips the step if one is not finite."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from optax_mup import _checks
from optax_mup._linalg.workarounds import zeros_if
from optax_mup._rules.flat import FlatTransformation, Model, widened, zero_frozen
from optax_mup._rules.states import GuardState, LedgerState, WhiteningState
from optax_mup._trees import Arrays


def _if_finite(finite: Array, new: Any, old: Any) -> Any:
    """A part of the next state: `new`, or `old` if the step is skipped."""
    # A `where` would copy the momenta and whiteners at every step. So their own rules read
    # `Model.finite`, and leave them as they were.
    if isinstance(new, optax.TraceState):
        return new
    if isinstance(new, LedgerState):
        kept = jax.tree.map(functools.partial(jnp.where, finite), new, old)
        # A norm above its bound is reported even so, since it may be why the gradient is bad.
        within = (new.norm <= new.bound) & (old.norm <= old.bound)
        return kept._replace(norm=jnp.where(within, kept.norm, new.norm))
    if isinstance(new, WhiteningState):
        return new._replace(count=jnp.where(finite, new.count, old.count))
    return jnp.where(finite, new, old)


def guarded(max_grad_norm: ArrayLike | None, chain: FlatTransformation) -> FlatTransformation:
    """`chain` after a clip. If the gradients' norm is not finite, nothing changes but a count.

    `optax.apply_if_finite` would pass over the gradients once more and copy the whole state, and it
    lets through a number whose square overflows.
    """
    if max_grad_norm is not None:
        _checks.positive("max_grad_norm", max_grad_norm)
    clip = optax.identity() if max_grad_norm is None else optax.clip_by_global_norm(max_grad_norm)

    def update(grads: Arrays, state: Any, model: Model) -> tuple[Arrays, Any]:
        grads = zero_frozen(widened(grads, model.weights or grads), model)
        finite = jnp.isfinite(optax.tree.norm(grads, squared=True))

        def or_zeros(arrays: Any) -> Arrays:
            return {path: zeros_if(~finite, x) for path, x in arrays.items()}

        grads, own, old = or_zeros(clip.update(grads, optax.EmptyState())[0]), state[0], state[1:]
        steps, new = chain.update(grads, old, model._replace(finite=finite))
        choose = functools.partial(_if_finite, finite)
        special = optax.TraceState | WhiteningState | LedgerState
        new = jax.tree.map(choose, new, old, is_leaf=lambda x: isinstance(x, special))
        return or_zeros(steps), (GuardState(own.skipped + jnp.int32(~finite)), *new)

    return FlatTransformation(
        lambda model: (GuardState(jnp.zeros((), jnp.int32)), *chain.init(model)), update
    )
