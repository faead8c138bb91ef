"""Matrices large enough that a CPU keeps their Gram matrices in blocks."""

import numpy as np
import optax
import pytest

import optax_mup as mup
from optax_mup._linalg.symmetric import _FOUR_BLOCKS, BLOCKED_SIDE
from tests import references as ref
from tests.helpers import step_each

ODD = _FOUR_BLOCKS + 3
SHAPES = [(ODD, ODD), (_FOUR_BLOCKS, 2 * ODD), (BLOCKED_SIDE + 1,) * 2, (2 * ODD, ODD)]


@pytest.mark.slow_except("shape2")
@pytest.mark.parametrize("shape", SHAPES)
def test_msign(shape):
    gaussian = ref.gaussian(1, *shape)
    signs = mup.msign(np.concatenate([gaussian, ref.family(shape)]))
    norms = ref.norm(signs)
    assert np.all((norms >= 0.95) & (norms <= 1.02))
    assert ref.descent(gaussian[0], signs[0]) >= 0.97


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES[:2])
def test_a_step_out_is_clipped_and_a_decay_has_its_size(shape):
    weights = ref.family(shape)
    weights = (weights / ref.norm(weights)[:, None, None]).astype(np.float32)
    radius, still = (shape[0] / shape[1]) ** 0.5, np.zeros_like(weights)
    outward = 0.05 * mup.msign(weights + ref.gaussian(*shape) / 100)
    clipped, _ = step_each(mup.spectral_post_clip(radius), weights, outward)
    assert np.all((ref.norm(clipped) > 0.98) & (ref.norm(clipped) <= 1.005))

    decay = optax.chain(optax.scale_by_learning_rate(0.1), mup.spectral_pre_decay(0.1, 0.1))
    lost = (1 - ref.norm(step_each(decay, weights, still)[0])) / 0.01
    assert np.all((lost >= 0.98) & (lost <= 1.1))
