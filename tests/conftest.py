import numpy as np
import pytest

import optax_mup as mup
from optax_mup._lab.train.paths import by_path
from tests import emulation
from tests import references as ref
from tests.helpers import RealTask


@pytest.fixture(scope="session", autouse=True)
def _platform(request):
    if platform := request.config.getoption("--emulate"):
        with emulation.of(platform):
            yield
    else:
        yield


@pytest.fixture(params=[None, "bfloat16", "float16"])
def ns_dtype(request):
    """The platform's own route, and the accelerators' in real half-precision arrays."""
    return request.param


@pytest.fixture
def exact_products():
    """For a test of equations, whose tolerance is that of float32."""
    with emulation.exact_products():
        yield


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
