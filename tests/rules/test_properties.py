"""The bounds, on drawn spectra, scales, rates and step sequences."""

import functools

import hypothesis
import jax
import numpy as np
import optax
import pytest
from hypothesis import strategies as st

import optax_mup as mup
from tests import references as ref

SHAPE, STEPS = (20, 36), 12
seeded = hypothesis.settings(derandomize=True, deadline=None, database=None, max_examples=60)


def powers_of_ten(low, high):
    return st.floats(low, high).map(lambda x: 10.0**x)


@st.composite
def matrices(draw):
    """Of norm 1, with ties, gaps and zeros among the other singular values."""
    value = st.floats(0, 1) | powers_of_ten(-6, 0).map(lambda gap: 1 - gap)
    rest = draw(st.lists(value, min_size=min(SHAPE) - 1, max_size=min(SHAPE) - 1))
    # With few seeds, gradients often share the weight's singular vectors, which is the hard case.
    return ref.with_spectrum(SHAPE, np.array([1.0, *rest]), seed=draw(st.integers(0, 2)))


@functools.partial(jax.jit, static_argnums=(0, 1))
def trajectory(rule, ns_dtype, weight, gradients, rate, radius):
    descend, given = optax.scale_by_learning_rate(rate), {"ns_dtype": ns_dtype}
    sign = mup.scale_by_msign(**given)
    parts = {
        "clip": (sign, descend, mup.spectral_post_clip(radius, **given)),
        "decay": (sign, descend, mup.spectral_pre_decay(rate, 1 / radius, **given)),
        "sphere": (descend, mup.spectral_sphere_retract(rate, radius, **given)),
    }
    tx = optax.chain(*parts[rule])

    def step(carry, gradient):
        weight, state = carry
        updates, state = tx.update(gradient, state, weight)
        return (weight + updates, state), weight + updates

    return jax.lax.scan(step, (weight, tx.init(weight)), gradients)[1]


@pytest.mark.slow_except("clip-None")
@pytest.mark.parametrize("ns_dtype", [None, "bfloat16", "float16"])
@pytest.mark.parametrize("rule", ["clip", "decay", "sphere"])
@seeded
@hypothesis.given(
    weight=matrices(),
    pair=st.tuples(matrices(), matrices()),
    start=powers_of_ten(-2, 2),
    share=powers_of_ten(-5, -0.5),
    radius=powers_of_ten(-1, 1),
)
def test_the_promise_holds(rule, ns_dtype, weight, pair, start, share, radius):
    bound, gradients = radius * ref.unit(weight), -np.repeat(pair, STEPS // 2, axis=0)
    weight = np.float32(start * bound) * weight
    ratios = ref.norm(trajectory(rule, ns_dtype, weight, gradients, share * radius, radius)) / bound
    assert ratios.max() <= {"clip": 1.005, "decay": 1.02 * max(start, 1), "sphere": 1.01}[rule]
    assert rule != "sphere" or ratios.min() >= 0.99


@seeded
@hypothesis.given(x=matrices(), size=powers_of_ten(-25, 25), ratio=powers_of_ten(-1, 3))
def test_msign_and_mclip(x, size, ratio):
    x = np.float32(size) * x
    assert 0.95 <= ref.norm(mup.msign(x)) <= 1.02
    assert ref.distance(mup.mclip(x, size / ratio), ref.mclip(x, size / ratio)) <= 0.02
