"""Batches, chunks and padding change no result."""

import chex
import jax
import numpy as np
import optax
import pytest

import optax_mup as mup
from optax_mup._engine import batches
from tests import references as ref
from tests.helpers import update_once

LAYOUT = {"*": mup.Rule("hidden", in_axes=-2, out_axes=-1)}


def chained(ns_dtype=None):
    given = {"ns_dtype": ns_dtype, "layout": LAYOUT}
    return optax.chain(mup.sso(0.1, **given), mup.spectral_post_clip(1.9, **given))


def renormalized():
    return mup.renormalize(1.0, layout=LAYOUT)


def signs(ns_dtype=None):
    """So few steps give only a rough sign, which would show if a chunk were worked on twice."""
    return mup.scale_by_msign(ns_steps=1, ns_dtype=ns_dtype, layout=LAYOUT)


def problem(shapes):
    params = {path: ref.gaussian(*shape) / 4 for path, shape in shapes.items()}
    return params, {path: ref.gaussian(*shape, seed=1) for path, shape in shapes.items()}


@pytest.mark.slow_except("signs-None")
@pytest.mark.parametrize("ns_dtype", [None, "float16"])
@pytest.mark.parametrize("make", [chained, signs])
def test_a_prime_count_in_overlapping_chunks(make, ns_dtype, monkeypatch):
    params, grads = problem({"w": (7, 8, 12)})
    expected = update_once(make(ns_dtype), params, grads)[0]
    monkeypatch.setattr(batches, "CPU_CHUNK", 3 * params["w"][0].nbytes)
    jax.clear_caches()
    found = update_once(make(ns_dtype), params, grads)[0]
    chex.assert_trees_all_close(found, expected, atol=2e-3 if ns_dtype else 1e-4)


@pytest.mark.slow_except("renormalized")
@pytest.mark.parametrize("make", [chained, renormalized])
def test_shapes_that_share_a_padded_batch_step_as_they_would_alone(make):
    params, grads = problem({"large": (30, 20), "wide": (7, 25), "square": (2, 9, 9)})
    together, state = update_once(make(), params, grads)
    for path in ("wide", "square"):
        alone, own = update_once(make(), {path: params[path]}, {path: grads[path]})
        np.testing.assert_allclose(together[path], alone[path], atol=1e-4)
        chex.assert_trees_all_equal_shapes(mup.diagnostics(state)[path], mup.diagnostics(own)[path])


def test_many_leaves_get_their_own_results_and_share_their_kernels():
    _, grads = problem({"w": (40, 6, 10)})
    leaves, part = list(grads["w"]), mup.scale_by_msign(layout=LAYOUT)
    compiled = jax.jit(part.update).lower(leaves, ()).compile()
    np.testing.assert_allclose(compiled(leaves, ())[0], part.update(grads, ())[0]["w"], atol=1e-5)
    assert compiled.as_text().count(" slice(") < 10
