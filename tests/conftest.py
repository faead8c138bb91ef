import numpy as np
import pytest

import optax_mup as mup
from optax_mup._lab.train.paths import by_path
from tests import emulation
from tests import references as ref
from tests.helpers import RealTask


def pytest_configure(config):
    text = "slow_except(*ids): `make test` runs only these cases of the test, and the rest are slow"
    config.addinivalue_line("markers", text)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Applies `slow_except`. An id is what pytest prints in brackets after the test's name."""
    cases = yield
    if isinstance(cases, list) and cases and (quick := cases[0].get_closest_marker("slow_except")):
        by_id = {case.callspec.id: case for case in cases}
        if unknown := set(quick.args) - set(by_id):
            raise ValueError(f"{cases[0].originalname} has no case {unknown}, only {list(by_id)}.")
        for name in set(by_id) - set(quick.args):
            by_id[name].add_marker(pytest.mark.slow)
    return cases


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
