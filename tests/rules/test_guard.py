"""One bad gradient costs the recipe one step."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optax_mup as mup
from tests import references as ref
from tests.helpers import stepper

# The eight alike leaves are stepped as one stack.
SHAPES = {"w": (6, 10), "scale": (6,)} | {f"w{i}": (4, 4) for i in range(8)}


def gradients(step):
    return {path: ref.gaussian(*shape, seed=step) / 8 for path, shape in SHAPES.items()}


def spoilt(path, value):
    grads = gradients(99)
    grads[path].flat[1] = value
    return grads


@pytest.mark.slow_except("given0-float32")
@pytest.mark.parametrize(
    ("given", "dtype"),
    [
        ({}, "float32"),
        ({"ns_dtype": "bfloat16"}, "bfloat16"),
        ({"ns_dtype": "float16", "max_grad_norm": None}, "float32"),
    ],
)
def test_a_run_with_bad_gradients_ends_where_it_would_without_them(given, dtype):
    """They come at the first step, at one that refreshes the whiteners, and at others."""
    tx, params = mup.recipe(7, radius=0.9, **given), optax.tree.cast(gradients(50), dtype)
    bad = {0: ("w", np.nan), 2: ("scale", np.inf), 4: ("w3", 1e30), 5: ("w", -np.inf)}
    step = stepper(tx)
    clean = hit = (params, jax.jit(tx.init)(params))
    for i in range(7):
        if i in bad:
            before, hit = hit, step(*hit, spoilt(*bad[i]))
            chex.assert_trees_all_equal((hit[0], hit[1][1:]), (before[0], before[1][1:]))
        clean, hit = step(*clean, gradients(i)), step(*hit, gradients(i))
    chex.assert_trees_all_equal(hit[0], clean[0])
    assert ref.distance(hit[0]["w"], ref.f64(params["w"])) > 0.1
    assert [mup.scalar_diagnostics(run[1])["skipped_steps"] for run in (clean, hit)] == [0, 4]
    report = mup.norm_report(*hit)
    assert report.skipped_steps == 4
    assert str(report).endswith("not finite: 4")


@pytest.mark.slow
def test_a_large_finite_gradient_is_clipped_and_not_counted():
    tx, params = mup.recipe(9), gradients(50)
    _, state = stepper(tx)(params, tx.init(params), spoilt("scale", 1e18))
    assert optax.tree.get(state, "nu")["scale"].max() == pytest.approx(0.05)
    assert mup.scalar_diagnostics(state)["skipped_steps"] == 0


@pytest.mark.slow
def test_the_count_shows_through_nnx():
    model = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, mup.recipe(9), wrt=nnx.Param)
    nnx.jit(nnx.Optimizer.update)(optimizer, model, optax.tree.scale(jnp.nan, nnx.state(model)))
    assert np.isfinite(model.kernel[...]).all()
    assert mup.scalar_diagnostics(optimizer)["skipped_steps"] == 1
    assert mup.norm_report(model, optimizer).skipped_steps == 1
