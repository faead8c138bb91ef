import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from optax.contrib import MuonDimensionNumbers

import optax_mup as mup
from tests import references as ref
from tests.spec.reading import read, stacked, under

KEY = jax.random.key(0)
LINEAR = {"weight": "hidden oi", "bias": "bias o"}


class Block(eqx.Module):
    a: eqx.nn.LayerNorm
    b: eqx.nn.MultiheadAttention
    c: eqx.nn.Linear

    def __init__(self, key):
        self.a = eqx.nn.LayerNorm(16)
        self.b = eqx.nn.MultiheadAttention(2, 16, key=key)
        self.c = eqx.nn.Linear(16, 64, key=key)


BLOCK = {f"b/{name}_proj/weight": "hidden oi" for name in ("query", "key", "value", "output")}
BLOCK |= {"a/weight": "gain o", "a/bias": "bias o"} | under("c", LINEAR)


class Transformer(eqx.Module):
    first: eqx.nn.Embedding
    body: Block
    last: eqx.nn.Linear

    def __init__(self, scanned):
        self.first = eqx.nn.Embedding(50, 16, key=KEY)
        self.body = eqx.filter_vmap(Block)(jax.random.split(KEY, 3)) if scanned else Block(KEY)
        self.last = eqx.nn.Linear(16, 50, use_bias=False, key=KEY)


@pytest.mark.parametrize("scanned", [False, True])
def test_a_transformer(scanned):
    expected = {"first/weight": "embedding io", "last/weight": "head oi"}
    expected |= under("body", stacked(BLOCK) if scanned else BLOCK)
    assert read(eqx.filter_eval_shape(Transformer, scanned)) == expected


def test_convolutions():
    def build():
        return [
            eqx.nn.Conv2d(3, 8, 3, key=KEY),
            eqx.nn.Conv1d(8, 8, 4, groups=8, key=KEY),
            eqx.nn.ConvTranspose2d(8, 6, 2, key=KEY),
        ]

    assert list(read(eqx.filter_eval_shape(build)).values()) == [
        *("hidden oiii", "bias ooo"),
        *("gain oii", "bias oo"),
        *("hidden oiii", "bias ooo"),
    ]


def test_a_tree_of_dimension_numbers_is_not_taken_for_a_function():
    params = eqx.filter(eqx.nn.MLP(4, 3, 8, 1, key=KEY), eqx.is_array)
    specs = jax.tree.map(lambda x: MuonDimensionNumbers(0, 1) if x.ndim == 2 else None, params)
    assert callable(specs)
    assert read(params, specs)["layers/0/weight"] == "hidden io"
    assert read(params)["layers/0/weight"] == "hidden oi"


@pytest.mark.slow
def test_a_model_trains_on_its_sphere():
    model = mup.initialize(KEY, eqx.nn.MLP(4, 2, 32, 1, key=KEY))
    x, tx = ref.gaussian(64, 4), mup.sso(0.05)

    @eqx.filter_jit
    def step(model, state):
        error = eqx.filter_value_and_grad(lambda m: jnp.mean((jax.vmap(m)(x) - x[:, :2]) ** 2))
        loss, grads = error(model)
        updates, state = tx.update(grads, state, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates), state, loss

    state, losses = tx.init(eqx.filter(model, eqx.is_array)), []
    for _ in range(40):
        model, state, loss = step(model, state)
        losses.append(loss)
    assert losses[-1] < 0.1 * losses[0]
    norms = [ref.norm(layer.weight) for layer in model.layers]
    np.testing.assert_allclose(norms, 2 * np.sqrt([32 / 4, 2 / 32]), rtol=0.01)
    assert mup.norm_report(model, state).worst == pytest.approx(1, abs=0.01)
