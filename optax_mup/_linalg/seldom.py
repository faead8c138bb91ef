"""Work that most steps skip.

It is written as a loop, which XLA runs in place. A conditional copies whatever it passes through.
Each has a `name`, by which profiles and the benchmarks find it.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_mup._checks import is_traced

Carry = TypeVar("Carry")


def never(x: Array) -> Array:
    """False, but only once `x` is known. It ties other work to `x`, in a way that XLA keeps."""
    return (x > 1) & (x < 0)


def zeros_if(condition: Array, x: Array) -> Array:
    """`jnp.where(condition, 0, x)`, with a zero that is no constant.

    The gradient of a scanned layer starts as an array of zeros. XLA on a GPU (JAX 0.10) merges that
    with any other of its shape, and so would hold it in memory through the whole training step.
    """
    return jnp.where(condition, (~condition).astype(x.dtype), x)


def repeat_while(
    name: str, needed: Callable[[Carry], Array], work: Callable[[Carry], Carry], carry: Carry
) -> Carry:
    # Outside `jit`, JAX would compile the loop anew at every step.
    while not is_traced(pending := needed(carry)):
        if not pending:
            return carry
        carry = work(carry)
    with jax.named_scope(name):
        return lax.while_loop(needed, work, carry)


@jax.custom_batching.custom_vmap
def _for_any(needed: Array) -> Array:
    return needed


_for_any.def_vmap(lambda _size, _batched, needed: (_for_any(needed.any()), False))


def only_if(name: str, needed: Array, work: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """Under `vmap` all do the work if any needs it, so it must be harmless to the others."""

    def once(both: tuple[Array, Carry]) -> tuple[Array, Carry]:
        return both[0] & False, work(both[1])

    return repeat_while(name, lambda both: both[0], once, (_for_any(needed), carry))[1]
