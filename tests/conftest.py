import jax
import numpy as np
import pytest
from jax import lax

import optax_mup as mup
from optax_mup._lab.paths import by_path
from optax_mup._linalg import products
from tests import references as ref
from tests.helpers import RealTask

MANTISSA_BITS = {"tpu": 7, "gpu": 10}


@pytest.fixture(params=["cpu", "tpu", "gpu"])
def rounding(request, monkeypatch):
    """Takes an accelerator's code path, and rounds default-precision products as it does."""
    if request.param == "cpu":
        yield request.param
        return

    def rounded(a, b):
        bits = MANTISSA_BITS[request.param]
        return products.exact(*(lax.reduce_precision(x, 8, bits) for x in (a, b)))

    monkeypatch.setattr(products, "fast", rounded)
    monkeypatch.setattr(products, "by_platform", lambda x, cpu, other: other(x))
    jax.clear_caches()
    yield request.param
    jax.clear_caches()


@pytest.fixture(scope="session")
def task():
    return RealTask()


@pytest.fixture(scope="session")
def real(task):
    """Hidden weights and their momenta from an SSO run, stacked by shape."""
    pairs, momentum = {}, {}
    for step, (_, grads, params, _) in enumerate(task.run(mup.sso(0.05, radius=2.0), 120, 2.0)):
        for path, weight in by_path(params).items():
            if path.startswith("blocks") and path.endswith("kernel"):
                momentum[path] = 0.9 * momentum.get(path, 0) + np.asarray(by_path(grads)[path])
                if step % 20 == 19:
                    pair = [ref.as_matrix(path, np.asarray(x)) for x in (weight, momentum[path])]
                    pairs.setdefault(pair[0].shape, []).append(pair)
    return [tuple(map(np.stack, zip(*same, strict=True))) for same in pairs.values()]
