"""How the iterations store and multiply their matrices, and how that is chosen for a platform.

On a CPU the cost is FLOPs. On an accelerator it is bytes moved and kernels launched, and only half
types get the full speed of the matrix units. There, matrices are *stored* in a half type, while
products are summed and all other arithmetic is done in float32.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_mup._linalg import products, symmetric

Result = TypeVar("Result")

FLOAT16, BFLOAT16, FLOAT32 = map(jnp.dtype, ("float16", "bfloat16", "float32"))
# Half of float16's largest number.
_FLOAT16_ROOM = 2**15


class Route(NamedTuple):
    """A storage type on a platform. It is a static argument, so each route is traced separately."""

    # The half type in which to store matrices. None leaves them at full width: float32 or float64.
    half: jnp.dtype | None
    cpu: bool

    @property
    def frugal(self) -> bool:
        """Whether to save FLOPs at the price of more kernels. Every product is then exact."""
        return self.cpu and self.half is None

    @property
    def coarse(self) -> bool:
        """Whether products may round to bfloat16, as a TPU's full-width ones do too."""
        return not self.frugal and self.half != FLOAT16

    def for_dtype(self, dtype: jnp.dtype) -> "Route":
        """The route for matrices of this dtype. float64 is never stored in a half type."""
        return self._replace(half=None) if dtype == jnp.float64 else self

    def store(self, x: Array) -> Array:
        return x if self.half is None else x.astype(self.half)

    def narrow(self, x: Array) -> Array:
        """`x` rescaled by `fit` and stored. If it is in the half type, that was done already."""
        return x if self.half is not None and x.dtype == self.half else self.store(fit(x))

    def product(self, a: Array, b: Array) -> Array:
        """`a @ b` of stored matrices, at full width."""
        if self.half is None:
            return products.fast(a, b)
        if self.cpu:
            # Some CPU builds refuse half operands with a float32 result. This gives the same.
            return products.exact(widen(a), widen(b))
        return jnp.matmul(a, b, precision=lax.Precision.DEFAULT, preferred_element_type=FLOAT32)

    def split(self, x: Array) -> tuple[Array, Array | None]:
        """`x` as the sum of two stored matrices: itself rounded, and the rounding error or None."""
        if self.half is None:
            return x, None
        # Not a cast to the half type and back, which XLA may remove.
        kind = jnp.finfo(self.half)
        high = lax.reduce_precision(x, kind.nexp, kind.nmant)
        return self.store(high), self.store(x - high)

    def apply(self, rows: Array, matrix: Array) -> Array:
        """A few full-width rows times a stored matrix, without rounding the rows."""
        high, low = self.split(rows)
        if low is None:
            return products.exact(rows, matrix)
        both = self.product(jnp.concatenate([high, low]), matrix)
        return both[: len(rows)] + both[len(rows) :]

    def gram(self, x: Array) -> Array:
        """`XᵀX` of a tall or square matrix, stored."""
        if self.frugal:
            return self.precise_gram(x, None)
        x = self.store(x)
        return self.store(self.product(x.T, x))

    def precise_gram(self, high: Array, low: Array | None) -> Array:
        """`XᵀX` at full width, from the `split` of `X`.

        Two half products cost far less than one in float32, which gets no matrix units on a GPU.
        They leave an antisymmetric error, which moves no singular value to first order.
        """
        if low is not None:
            return self.product(high.T, high) + 2 * self.product(high.T, low)
        if self.frugal and high.shape[1] >= symmetric.BLOCKED_SIDE:
            return symmetric.gram(high)
        return products.exact(high.T, high)


def fitted_peak(longer_side: int) -> float:
    """How large a matrix's entries may be, up to 1, without its Gram matrix overflowing float16."""
    return 2.0 ** min(math.floor(math.log2(_FLOAT16_ROOM / longer_side) / 2), 0)


def fit(x: Array, sides: tuple[tuple[int, ...], ...] = ((0,), (1,))) -> Array:
    """Scales each matrix to a largest entry of `fitted_peak`. `sides` are its in and out axes."""
    longer = max(math.prod(x.shape[axis] for axis in side) for side in sides)
    peak = lax.stop_gradient(jnp.max(jnp.abs(x), sum(sides, ()), keepdims=True))
    return products.divide(x, peak) * fitted_peak(longer)


def widen(x: Array) -> Array:
    return x.astype(products.working_dtype(x.dtype))


def by_platform(ns_dtype: jnp.dtype | None, function: Callable[..., Result], *args: Any) -> Result:
    """`function(route, *args)`, on the route of whichever platform the program is lowered for."""

    def on(half: jnp.dtype | None, cpu: bool = False) -> Callable[..., Result]:
        return functools.partial(function, Route(half, cpu))

    if ns_dtype is None:
        # float16 has three more bits than bfloat16 at the same speed, and older GPUs such as
        # Colab's T4 have no other half type. TPUs have only bfloat16.
        cpu, tpu, gpu = on(None, cpu=True), on(BFLOAT16), on(FLOAT16)
        return lax.platform_dependent(*args, cpu=cpu, tpu=tpu, default=gpu)
    half = None if ns_dtype == FLOAT32 else ns_dtype
    return lax.platform_dependent(*args, cpu=on(half, cpu=True), default=on(half))


def differentiable(
    ns_dtype: jnp.dtype | None, function: Callable[..., Result], *args: Any
) -> Result:
    """`by_platform`, but at full width wherever it is differentiated.

    Matrices are scaled to fit the half type, but their derivatives can have any size.
    """
    chosen = jax.custom_jvp(lambda *args: by_platform(ns_dtype, function, *args))
    full_width = functools.partial(by_platform, FLOAT32, function)
    chosen.defjvp(lambda primals, tangents: jax.jvp(full_width, primals, tangents))
    return chosen(*args)
