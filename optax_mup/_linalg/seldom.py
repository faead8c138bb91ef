"""Control flow for work that most steps skip.

Both functions compile to a while loop, which XLA runs in place, where `lax.cond` would copy every
array that passes through it. `name` labels the loop in profiles and for `benchmarks/hlo.py`.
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
    """`lax.while_loop`, but a Python loop outside `jit`, where that would compile at each call."""
    while not is_traced(pending := needed(carry)):
        if not pending:
            return carry
        carry = work(carry)
    with jax.named_scope(name):
        return lax.while_loop(needed, work, carry)


@jax.custom_batching.custom_vmap
def _for_any(needed: Array) -> Array:
    """`needed` itself, and under `vmap` whether it is true anywhere in the batch."""
    return needed


_for_any.def_vmap(lambda _size, _batched, needed: (_for_any(needed.any()), False))


def only_if(name: str, needed: Array, work: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """`work(carry)` if `needed`, and otherwise `carry`.

    Under `vmap` the whole batch does the work if any member needs it, so it must not harm the rest.
    """

    def once(both: tuple[Array, Carry]) -> tuple[Array, Carry]:
        return both[0] & False, work(both[1])

    return repeat_while(name, lambda both: both[0], once, (_for_any(needed), carry))[1]
