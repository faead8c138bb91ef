"""Keeps a jaxpr in the plain form that `graph.py` reads: arrays in and out, and no hidden state."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
from jax.core import eval_jaxpr

# With these set, JAX computes the same but writes it with objects that have no stable form.
_FLAGS = ("jax_scan3", "jax_remat3", "jax_custom_jvp3", "jax_custom_vjp3")
_REF_EFFECTS = {"ReadEffect", "WriteEffect", "AccumEffect", "InternalMutableArrayEffect"}


@contextlib.contextmanager
def usual_primitives() -> Iterator[None]:
    """What is traced in here has JAX's usual `scan`, `checkpoint` and custom derivatives."""
    with contextlib.ExitStack() as stack:
        for name in filter(jax.config.values.get, _FLAGS):
            jax.config.update(name, False)
            stack.callback(jax.config.update, name, True)
        yield


def without_refs(closed: Any) -> Any:
    """The same function, with each write to a `jax.Ref` as a new array."""
    effects = {type(effect).__name__ for effect in closed.effects}
    if not (effects & _REF_EFFECTS or getattr(closed.jaxpr, "is_high", False)):
        return closed
    # JAX has no public name for this. It is imported late, so that only such models rest on it.
    from jax._src.state import discharge

    # A ref that the function closes over is replaced by a copy, which leaves the user's as it is.
    with jax.ensure_compile_time_eval():
        copies = {i: x[...] for i, x in enumerate(closed.consts) if isinstance(x, jax.Ref)}

    def with_copies(*args: Any) -> Any:
        consts = [jax.new_ref(copies[i]) if i in copies else x for i, x in enumerate(closed.consts)]
        return eval_jaxpr(closed.jaxpr, consts, *args)

    # Under JAX 0.7, the form for closed jaxprs has the first name.
    rewrite = getattr(discharge, "discharge_state2", discharge.discharge_state)
    return rewrite(jax.make_jaxpr(with_copies)(*closed.in_avals))
