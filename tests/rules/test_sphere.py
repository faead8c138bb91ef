import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_mup as mup
from optax_mup import _checks
from optax_mup._lab.train.paths import by_path
from optax_mup._linalg import routes
from optax_mup._linalg.tangent import tangent_direction
from tests import references as ref
from tests.helpers import step_once, stepper

SOLVERS = ["subspace", "bisection"]


def directions(weights, momenta, solver, ns_steps=5, ns_dtype=None):
    """The solver's tall directions, with the vectors that the sphere's `init` stores."""
    if weights.shape[1] < weights.shape[2]:
        weights, momenta = weights.mT, momenta.mT
    layout = {"*": mup.Rule(in_axes=1, out_axes=2)}
    stored = mup.diagnostics(mup.spectral_sphere_retract(0.1, layout=layout).init(weights))[""]
    found = solved(momenta, stored.u, stored.v, solver, ns_steps, ns_dtype)
    return map(ref.f64, (weights, momenta, stored.u, stored.v, found.direction))


def solved(momenta, u, v, solver, ns_steps, ns_dtype):
    def each(route, *given):
        zero = np.float32(0)
        return jax.vmap(lambda *x: tangent_direction(route, *x, zero, solver, ns_steps))(*given)

    return routes.by_platform(_checks.ns_dtype(ns_dtype), each, momenta, u, v)


@pytest.mark.slow
def test_subspace_solver_matches_bisection_on_real_momentum(ns_dtype, real):
    for weights, momenta in real:
        w, m, u, v, fast = directions(weights, momenta, "subspace", ns_dtype=ns_dtype)
        *_, slow = directions(weights, momenta, "bisection", ns_dtype=ns_dtype)
        assert ref.norm(fast).max() <= 1.02
        assert np.abs(np.einsum("bi,bij,bj->b", u, fast, v)).max() <= 1e-3
        assert np.min(np.einsum("bi,bij,bj->b", u, w, v) / ref.norm(w)) >= 0.99
        ratios = np.sum(m * fast, axis=(1, 2)) / np.sum(m * slow, axis=(1, 2))
        assert ratios.min() >= 0.998


@pytest.mark.slow_except("float16")
def test_momentum_that_is_nearly_normal_to_the_sphere(ns_dtype):
    """For `abᵀ` at the angles α and β to `u` and `v`, the best tangent descent is sin(α + β)."""
    problems = []
    for seed, (cosine, share) in enumerate(itertools.product([0.99, 0.999], [0, 0.2, 0.5, 1])):
        (u, a), (v, b) = (np.linalg.qr(ref.gaussian(n, 2, seed=seed))[0].T for n in (96, 64))
        alpha, beta = np.arccos(cosine**share), np.arccos(cosine ** (1 - share))
        a, b = np.cos(alpha) * u + np.sin(alpha) * a, np.cos(beta) * v + np.sin(beta) * b
        problems.append((np.outer(a, b), u, v, np.sin(alpha + beta)))
    m, u, v, best = map(np.float32, zip(*problems, strict=True))
    found = ref.f64(solved(m, u, v, "subspace", 5, ns_dtype).direction)
    assert np.min(np.sum(m * found, axis=(1, 2)) / best) >= 0.9
    assert np.abs(np.einsum("bi,bij,bj->b", u, found, v)).max() <= 1e-3
    assert ref.norm(found).max() <= 1.02


@pytest.mark.slow
def test_a_new_top_outside_the_warm_vectors_block_is_found(ns_dtype):
    """A block-diagonal weight and step keep the old top exactly orthogonal to the other blocks."""
    mask = np.kron(np.eye(2), np.ones((48, 48), np.float32)).astype(np.float32)
    weights = ref.gaussian(120, 96, 96) * mask
    weights *= np.float32(2 / ref.norm(weights))[:, None, None]
    layout = {"*": mup.Rule(in_axes=1, out_axes=2)}
    tx = mup.sso(0.3, ns_dtype=ns_dtype, layout=layout)
    step, state = stepper(tx), tx.init(weights)
    for i in range(12):
        weights, state = step(weights, state, ref.gaussian(120, 96, 96, seed=i + 1) * mask)
        np.testing.assert_allclose(ref.norm(weights), 2, rtol=0.01)


def test_each_step_searches_from_new_vectors():
    """Or a top that was missed once would be missed for good. Here every vector is a top one."""
    eye, part = np.eye(16, dtype=np.float32), mup.renormalize(1.0)
    state = part.init(eye)._replace(v=np.zeros(16, np.float32))
    first, second = (part.update(0 * eye, state._replace(count=jnp.int32(i)), eye) for i in (0, 1))
    assert abs(first[1].v @ second[1].v) < 0.9


def gapped_problem(shape):
    sigma = ref.spectra(min(shape))["gapped"]
    weight = ref.with_spectrum(shape, 1.5 * sigma * np.sqrt(shape[1] / shape[0]))
    u, v = ref.top_vectors(weight)
    return weight, (ref.gaussian(*shape) + 3 * np.outer(u, v)).astype(np.float32), u, v


@pytest.mark.slow_except("shape0")
@pytest.mark.parametrize("shape", [(24, 40), (40, 24), (24, 24)])
@pytest.mark.usefixtures("exact_products")
def test_subspace_solver_descends_as_the_float64_solution(shape):
    weight, gradient, u, v = gapped_problem(shape)
    best = np.sum(gradient * ref.tangent_direction(gradient, u, v)[0])
    _, momentum, *_, direction = directions(weight[None], gradient[None], "subspace", ns_steps=10)
    assert np.sum(momentum * direction) == pytest.approx(best, rel=0.002)
    assert ref.norm(direction[0]) <= 1.02


@pytest.mark.slow_except("bisection-shape0")
@pytest.mark.parametrize(
    ("solver", "shape"),
    [("bisection", (24, 40)), ("bisection", (40, 24)), *((s, (1, 9)) for s in SOLVERS)],
)
@pytest.mark.usefixtures("exact_products")
def test_one_step_follows_the_equations(solver, shape):
    weight, gradient, u, v = gapped_problem(shape)
    part = mup.spectral_sphere_retract(0.1, 1.5, solver=solver, ns_steps=10)
    new, state = step_once(optax.chain(optax.scale_by_learning_rate(0.1), part), weight, gradient)

    direction, multiplier = ref.tangent_direction(gradient, u, v)
    moved = weight - 0.1 * ref.unit(weight) * direction
    expected = moved * 1.5 * ref.unit(weight) / ref.norm(moved)
    assert ref.distance(new - weight, expected - weight) < 5e-3
    found = mup.diagnostics(state)[""]
    assert found.multiplier == pytest.approx(multiplier, rel=0.01)
    assert abs(found.residual) <= 2e-4
    assert abs(np.dot(found.u, ref.top_vectors(new)[0])) > 0.9999
    assert abs(np.dot(found.v, ref.top_vectors(new)[1])) > 0.9999


@pytest.mark.usefixtures("exact_products")
def test_muon_sphere_is_a_plain_step_and_a_rescaling():
    weight, update = ref.gaussian(24, 40) / 6, ref.gaussian(24, 40, seed=1)
    part = mup.spectral_sphere_retract(0.1, 1.5, solver="none", ns_steps=10)
    moved = weight + 0.1 * ref.unit(weight) * ref.msign(update)
    expected = moved * 1.5 * ref.unit(weight) / ref.norm(moved)
    assert ref.distance(step_once(part, weight, update)[0], expected) < 1e-4


@pytest.mark.slow
@pytest.mark.usefixtures("exact_products")
def test_only_the_direction_of_the_input_matters():
    weight, update = ref.gaussian(24, 40) / 6, ref.gaussian(24, 40, seed=1)
    part = mup.spectral_sphere_retract(0.1)
    step, state = stepper(part), part.init(weight)
    small, large = (step(weight, state, size * update)[0] for size in (1e-20, 1e20))
    np.testing.assert_allclose(small, large, atol=1e-5)


def test_other_roles_take_their_own_step_and_are_never_scaled_up():
    params = {"scale": np.float32([0.5, 1.95, -1]), "bias": np.float32([0, 0, 0, 0])}
    updates = {"scale": np.float32([7, 1e-3, 0]), "bias": np.float32([3, 0, 0, -4])}
    new, _ = step_once(mup.spectral_sphere_retract(0.1, 2.0), params, updates)
    np.testing.assert_allclose(new["scale"], [0.6, 2.0, -1], rtol=1e-6)
    np.testing.assert_allclose(new["bias"], [0.12, 0, 0, -0.16], rtol=1e-6)


def test_unconstrained_leaves_take_their_steepest_step_and_no_more():
    params = {"w": 9 * np.eye(4, dtype="f"), "scale": np.float32([9, 9])}
    updates = {"w": np.diag(np.float32([3, 2, 1, -1])), "scale": np.float32([7, -1e-3])}
    part = mup.spectral_sphere_retract(0.1, 2.0, layout={"*": {"constrained": False}})
    new, _ = step_once(part, params, updates)
    for path, x in new.items():
        np.testing.assert_allclose(x - params[path], 0.1 * np.sign(updates[path]), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "how",
    [
        {},
        {"ns_dtype": "bfloat16"},
        {"ns_dtype": "float16"},
        {"solver": "bisection"},
        {"solver": "none", "estimator": "power"},
    ],
    ids=str,
)
def test_a_real_run_stays_on_the_sphere(task, how):
    part = mup.spectral_sphere_retract(0.05, 2.0, **how)
    tx = optax.chain(optax.trace(0.9, nesterov=True), optax.scale_by_learning_rate(0.05), part)
    losses = []
    for loss, _, params, state in task.run(tx, 120, radius=2.0):
        losses.append(loss)
        stored = mup.diagnostics(jax.device_get(state))
        for path, weight in by_path(params).items():
            if stored[path].u is not None:
                assert ref.role_norm(path, weight) == pytest.approx(2.0, rel=0.01)
                w = ref.as_matrix(path, ref.f64(weight))
                assert ref.f64(stored[path].u) @ w @ ref.f64(stored[path].v) >= 0.99 * ref.norm(w)
                assert "solver" in how or abs(stored[path].residual) <= 1e-3
    assert np.mean(losses[-10:]) < 0.5 * losses[0]
