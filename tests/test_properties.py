"""The ready optimizers at their defaults, on drawn shapes, types, gradient scales and ranks."""

import functools
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_mup as mup
from tests import references as ref
from tests.helpers import stepper

RATE, STEPS, DRAWS = 0.05, 6, 12
# Each with its limit on norm over bound, if it has a bound.
OPTIMIZERS = {
    "muon": (mup.muon, None),
    "adamw": (mup.adamw, None),
    "post clip": (functools.partial(mup.muon, constraint="post_clip"), 1.005),
    "pre decay": (functools.partial(mup.muon, constraint="pre_decay"), 1.02),
    "sso": (mup.sso, 1.01),
    "muon_sphere": (mup.muon_sphere, 1.01),
    "hyperball": (mup.hyperball, 1.001),
    "fine_tune": (mup.fine_tune, 1.005),
    "recipe": (lambda rate, **given: mup.recipe(STEPS, learning_rate=rate, **given), 1.005),
}
DTYPES = ["float32", "bfloat16", "float16"]
ROLES = {"matrix": "hidden", "stack": "hidden", "table": "embedding", "readout": "head"}
LAYOUT = {path: mup.Rule(role, in_axes=-2, out_axes=-1) for path, role in ROLES.items()}


def drawn_shapes(rng):
    sides = [int(n) for n in np.exp(rng.uniform(0, np.log(80), 7))]
    shapes = {"matrix": sides[:2], "stack": [3, *sides[2:4]], "table": sides[4:6]}
    return shapes | {"readout": sides[5:7], "scale": sides[:1], "bias": sides[1:2]}


def drawn(rng, shape):
    """Of any rank and conditioning, with a largest entry of 1."""
    if len(shape) == 3:
        return np.stack([drawn(rng, shape[1:]) for _ in range(shape[0])])
    x = rng.standard_normal(shape)
    if len(shape) == 2:
        sigma = np.logspace(0, -rng.uniform(0, 6), rng.integers(1, min(shape) + 1))
        x = ref.with_spectrum(shape, sigma, rng.integers(1000))
    return x / np.abs(x).max()


def norms(path, x, rms=False):
    """In float64, in the role's own norm, for each slice."""
    x = ref.f64(x)
    if ROLES.get(path) == "hidden":
        return ref.rms(x, (-2, -1)) if rms else ref.norm(x)
    axis = {"table": 1, "readout": 0, "bias": 0}.get(path)
    return np.max(np.abs(x) if axis is None else np.linalg.norm(x, axis=axis))


@pytest.mark.slow_except("fine_tune-float16")
@pytest.mark.parametrize("route", range(3), ids=DTYPES)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_step_descends_the_bound_holds_and_all_stays_finite(name, route):
    """Each optimizer meets each type of weights on one of the routes."""
    rng, (make, limit) = np.random.default_rng([zlib.crc32(name.encode()), route]), OPTIMIZERS[name]
    dtype, shapes = DTYPES[(route + list(OPTIMIZERS).index(name)) % 3], drawn_shapes(rng)
    tx = make(RATE, layout=LAYOUT, **({} if name == "adamw" else {"ns_dtype": DTYPES[route]}))
    step, init, eps = stepper(tx), jax.jit(tx.init), float(jnp.finfo(dtype).eps)
    for _ in range(DRAWS):
        sizes = {path: 10 ** rng.uniform(-2, 0.5) * (rng.random() > 0.15) for path in shapes}
        params = {p: jnp.asarray(sizes[p] * drawn(rng, s), dtype) for p, s in shapes.items()}
        # Past these, Adam's second moment leaves float32's range or falls under its epsilon.
        scale, state = 10 ** rng.uniform(-10, 17), init(params)
        grads = {path: np.float32(scale * drawn(rng, shape)) for path, shape in shapes.items()}
        bounds = {path: np.asarray(x.bound) for path, x in mup.diagnostics(state).items()}

        # The gradient's own step is what is left after the step that decays and clips make alone.
        moved, idle = (
            step(params, state, g)[0] for g in (grads, jax.tree.map(np.zeros_like, grads))
        )
        slopes = {
            p: np.vdot(ref.f64(moved[p]) - ref.f64(idle[p]), g / scale) for p, g in grads.items()
        }
        assert sum(slopes.values()) < 0, (shapes, slopes)
        for path, slope in slopes.items():
            noise = (eps + 1e-4) * np.vdot(
                np.abs(ref.f64(params[path])), np.abs(grads[path] / scale)
            )
            # Rescaling a step that is not tangent can undo more than it gained.
            if name not in ("muon_sphere", "hyperball"):
                assert slope <= noise, (path, shapes)

        for _ in range(STEPS):
            params, state = step(params, state, grads)
            assert all(np.isfinite(ref.f64(x)).all() for x in jax.tree.leaves((params, state)))
            for path, bound in bounds.items():
                ratio = norms(path, params[path], rms=name == "hyperball") / bound
                assert np.max(ratio) <= limit + (eps if dtype != "float32" else 0), (path, shapes)
        assert len(bounds) == (len(shapes) if limit else 0)
