"""What the default paths are made of. A CPU would not notice either fault."""

import re

import jax
import numpy as np
import optax
import pytest

import optax_mup as mup
from optax_mup._linalg import products

PARAMS = {name: np.ones((8, 20), np.float32) for name in ("w", "embedding", "head")}


@pytest.mark.slow_except("subspace")
@pytest.mark.parametrize("solver", ["subspace", "bisection"])
def test_every_product_states_its_precision_and_none_is_a_decomposition(solver, monkeypatch):
    tx = optax.chain(
        mup.scale_by_msign(),
        mup.spectral_pre_decay(0.1, 0.5),
        mup.spectral_post_clip(),
        mup.renormalize(),
        mup.spectral_sphere_retract(0.1, solver=solver),
    )
    # With `fast` made exact, a product of any other precision has bypassed the emulated rounding.
    monkeypatch.setattr(products, "fast", products.exact)
    jax.clear_caches()
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        program = jax.jit(lambda p: tx.update(p, tx.init(p), p)).lower(PARAMS).as_text()
    jax.clear_caches()
    dots = re.findall(r"dot_general.*", program)
    assert len(dots) > 20
    assert all("HIGHEST" in dot for dot in dots)
    assert "lapack" not in program
