"""Makes one platform compute as another does."""

import contextlib

import jax
import pytest
from jax import lax

from optax_mup._linalg import products, routes
from optax_mup._linalg.routes import BFLOAT16, FLOAT16, FLOAT32, Route

# The default half type, and the bits that a default-precision float32 product keeps.
PLATFORMS = {"tpu": (BFLOAT16, 7), "gpu": (FLOAT16, 10)}
_BY_PLATFORM = routes.by_platform


@contextlib.contextmanager
def _replaced(by_platform, fast):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(routes, "by_platform", by_platform)
        patch.setattr(products, "fast", fast)
        jax.clear_caches()
        yield
    jax.clear_caches()


def of(platform):
    """The accelerator's routes, with float32 products rounded as it rounds them."""
    half, bits = PLATFORMS[platform]

    def by_platform(ns_dtype, function, *args):
        ns_dtype = half if ns_dtype is None else ns_dtype
        route = Route(None, cpu=False) if ns_dtype == FLOAT32 else Route(ns_dtype, cpu=True)
        return function(route, *args)

    def fast(a, b):
        return products.exact(*(lax.reduce_precision(x, 8, bits) for x in (a, b)))

    return _replaced(by_platform, fast)


def exact_products():
    """Full-width storage and true float32 products, which a CPU has anyway."""
    if jax.default_backend() == "cpu" and routes.by_platform is _BY_PLATFORM:
        return contextlib.nullcontext()
    chosen = routes.by_platform
    return _replaced(lambda _, *rest: chosen(FLOAT32, *rest), products.exact)
