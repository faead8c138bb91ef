"""Work that most steps skip.

It is written as a loop, which XLA runs in place. A conditional copies whatever it passes through.
Each has a `name`, by which profiles and the benchmarks find it.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array, lax

from optax_mup._checks import is_traced

Carry = TypeVar("Carry")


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
