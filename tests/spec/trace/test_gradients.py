"""A parameter that has a gradient is read, however the gradient reaches it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from optax_mup._spec.trace.evaluate import evaluate
from optax_mup._spec.trace.factors import BASE_BRANCHES
from optax_mup._spec.trace.forward import Forward
from tests.spec.trace.reading import B, D, F, T, V, X, read, roles, scales, shaped

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
MATRIX = "hidden 0>1"


def written(x, w):
    ref = jax.new_ref(jnp.zeros((B, T, F)))
    ref[:, 1:] = x[:, 1:] @ w
    return ref[...]


def accumulated(x, w):
    ref = jax.new_ref(jnp.zeros((T, F)))
    lax.fori_loop(0, B, lambda i, _: jax.ref.addupdate(ref, ..., x[i] @ w), None)
    return ref[...]


@jax.custom_jvp
def spike(x):
    return (x > 0).astype(x.dtype)


spike.defjvp(lambda x, dx: (spike(*x), dx[0]))


@jax.custom_vjp
def sign(x):
    return jnp.where(x > 0, 1.0, -1.0)


sign.defvjp(lambda x: (sign(x), None), lambda _, g: (g,))


@jax.custom_vjp
def with_loss(x, loss):
    """Trains on an auxiliary loss without returning it."""
    return x


with_loss.defvjp(lambda x, loss: (x, None), lambda _, g: (g, 1.0))

LAYERS = {
    "a new ref": lambda x, w: jax.new_ref(x @ w)[...],
    "a weight in a ref": lambda x, w: x @ jax.new_ref(w)[...],
    "written in part": written,
    "inside jit": jax.jit(written),
    "accumulated": accumulated,
    "spikes": lambda x, w: spike(x @ w),
    "binary weights": lambda x, w: x @ sign(w),
    "an auxiliary loss": lambda x, w: with_loss(x, jnp.var(x @ w)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_the_matrix_is_read_and_the_graph_computes_the_same(name):
    assert roles(LAYERS[name], (D, F)) == [MATRIX]
    x, w = (np.random.default_rng(0).standard_normal(s, np.float32) for s in (X.shape, (D, F)))
    graph = Forward(lambda p, x: LAYERS[name](x, *p), [w], [x]).graph
    # A loop in a graph takes only its first step.
    if name != "accumulated":
        values = evaluate(
            graph.outputs, dict(zip(graph.inputs, map(jnp.asarray, (w, x)), strict=True))
        )
        np.testing.assert_allclose(values[graph.outputs[0]], LAYERS[name](x, w), atol=1e-5)


def test_a_ref_outside_the_function_is_read_and_left_as_it_was():
    ref = jax.new_ref(jnp.zeros((B, T, F)))

    def layer(x, w):
        ref[...] = x @ w
        return ref[...]

    found = read(lambda p, x: layer(x, p[0]) @ p[1], shaped((D, F), (F, V)), X)
    assert list(found.values()) == [MATRIX, "head 0>1"]
    assert not ref[...].any()


@pytest.mark.parametrize("flag", ["jax_scan3", "jax_remat3", "jax_custom_jvp3", "jax_custom_vjp3"])
def test_new_forms_of_scan_remat_and_custom_derivatives(flag, request):
    if flag not in jax.config.values:
        pytest.skip("This JAX has no such flag")
    request.addfinalizer(lambda old=jax.config.values[flag]: jax.config.update(flag, old))
    jax.config.update(flag, True)
    block = jax.checkpoint(lambda x, w: (x + jax.nn.relu(x) @ w, None))

    @jax.jit
    def forward(p, x):
        return sign(lax.scan(block, spike(x @ p[0]), p[1])[0]) @ p[2]

    params = shaped((D, D), (6, D, D), (D, V))
    # The trace that `jit` keeps from an earlier call must not be the one that is read.
    jax.eval_shape(forward, params, X)
    assert scales(forward, params, X) == pytest.approx([1, BASE_BRANCHES / 6, 8], 1e-5)
    assert jax.config.values[flag]
