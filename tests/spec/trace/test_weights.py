"""Weights that are computed from parameters and from arrays outside them."""

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax, nn

import optax_mup as mup
from tests.spec.trace.reading import (
    TOKENS,
    B,
    D,
    F,
    T,
    V,
    X,
    attend,
    heads,
    read,
    rms,
    scales,
    shaped,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
KEY, MATRIX, HEAD, RANK = jax.random.key(0), "hidden 0>1", "head 0>1", 2


def filled(shapes):
    return jax.tree.map(lambda x: jnp.asarray(np.ones(x.shape, x.dtype)), shapes)


def kept(where, forward, params, fixed, batch, reader=read):
    """Reads `forward(params, fixed, batch)`, with the last two handed over in one of five ways."""
    if where == "argument":
        return reader(forward, params, fixed, batch)
    if where == "closure":
        return reader(lambda p, x: forward(p, filled(fixed), x), params, batch)
    if where == "batch in a closure":
        return reader(lambda p, fixed: forward(p, fixed, filled(batch)), params, fixed)
    if where == "both in closures":
        return reader(lambda p: forward(p, *filled((fixed, batch))), params)
    found = reader(lambda p, x: forward(p[0], lax.stop_gradient(p[1]), x), [params, fixed], batch)
    return dict(list(found.items())[: len(params)]) if reader is read else found[: len(params)]


PLACES = ["argument", "closure", "batch in a closure", "both in closures", "frozen leaf"]
LORA = {
    "merged": lambda x, w, a, b: x @ (w + 2 * a @ b),
    "apart": lambda x, w, a, b: x @ w + w[0] + 2 * (x @ a @ b),
    "the factors merged": lambda x, w, a, b: x @ (a @ b) + w[0] + x @ w,
    "quantised": lambda x, w, a, b: x @ (w.astype(jnp.int8) * w[:1] + a @ b).astype(jnp.bfloat16),
}


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize("form", LORA)
@pytest.mark.parametrize("batch", [(B, T, D), (D,)], ids=["batch", "one example"])
def test_both_factors_of_lora_are_hidden(where, form, batch):
    def forward(p, w, x):
        return jnp.tanh(LORA[form](jnp.tanh(LORA[form](x, w[0], *p[:2])), w[1], *p[2:])) @ w[2]

    params, fixed = (
        shaped((D, RANK), (RANK, F), (F, RANK), (RANK, D)),
        shaped((D, F), (F, D), (D, V)),
    )
    assert list(kept(where, forward, params, fixed, *shaped(batch)).values()) == [MATRIX] * 4


@pytest.mark.parametrize("form", LORA)
def test_lora_on_a_frozen_output_layer(form):
    found = read(lambda p, w, x: LORA[form](x, w, *p), shaped((D, 1), (1, V)), *shaped((D, V)), X)
    assert list(found.values()) == [MATRIX] * 2


@pytest.mark.parametrize("where", ["argument", "closure", "frozen leaf"])
@pytest.mark.parametrize("form", ["merged", "apart"])
def test_lora_in_a_scanned_transformer_takes_no_factor_of_the_frozen_model(where, form):
    def forward(p, w, tokens):
        def block(x, own):
            p, w = own
            q, v = (heads(LORA[form](rms(x), w[i], *p[2 * i : 2 * i + 2])) for i in range(2))
            return x + attend(q, heads(rms(x) @ w[2]), v) @ w[3], None

        table = jnp.asarray(w[0])
        return rms(lax.scan(block, table[tokens], (p, w[1:]))[0]) @ table.T

    params, fixed = shaped(*[(6, D, RANK), (6, RANK, D)] * 2), shaped((V, D), *[(6, D, D)] * 4)
    assert list(kept(where, forward, params, fixed, TOKENS).values()) == ["hidden 1>2|0"] * 4
    assert kept(where, forward, params, fixed, TOKENS, scales) == [1] * 4


def test_lora_on_variables_of_an_nnx_module():
    class Frozen(nnx.Variable):
        pass

    class Model(nnx.Module):
        def __init__(self):
            self.base, self.head = Frozen(jnp.ones((D, F))), Frozen(jnp.ones((F, V)))
            self.a, self.b = nnx.Param(jnp.ones((D, RANK))), nnx.Param(jnp.ones((RANK, F)))

    for layer in LORA.values():

        def forward(m, x, layer=layer):
            return jnp.tanh(layer(x, m.base[...], m.a[...], m.b[...])) @ m.head[...]

        assert read(forward, Model(), X) == {"a": MATRIX, "b": MATRIX}


def spectral(w, u):
    v = lax.stop_gradient(w @ u / jnp.linalg.norm(w @ u))
    return w / (v @ w @ u)


def dora(p, w):
    return p[2] * (merged := w + p[0] @ p[1]) / jnp.linalg.norm(merged, axis=0)


def propagated(p, w, x):
    """A graph network, whose frozen matrix mixes positions and not features."""
    z = first = nn.relu(x @ p[0]) @ p[1]
    for _ in range(2):
        z = w[0] @ nn.relu(z) + first
    return z


FACTORS, BODY = [(D, RANK), (RANK, F)], [(D, F), (F, 3)]
# The model, the shapes of its parameters and of its other arrays, and the readings.
CASES = {
    "a full change": (
        lambda p, w, x: jnp.tanh(x @ (w[0] + p[0])) @ (w[1] + p[1]),
        BODY,
        BODY,
        [MATRIX, HEAD],
    ),
    "masks": (lambda p, w, x: x @ (w[0] * p[0]) @ (p[1] * w[1]), BODY, BODY, [MATRIX, HEAD]),
    "dora": (
        lambda p, w, x: x @ dora(p, w[0]) @ w[1],
        [*FACTORS, (F,)],
        BODY,
        [MATRIX, MATRIX, "gain >0"],
    ),
    "spectral norm": (
        lambda p, w, x: nn.relu(x @ spectral(p[0], w[0])) @ spectral(p[1], w[1]),
        [(D, F), (F, 1)],
        [(F,), (1,)],
        [MATRIX, HEAD],
    ),
    "LoRA's constant as an array": (
        lambda p, w, x: x @ (w[0] + w[1] * p[0] @ p[1]),
        FACTORS,
        [(D, F), ()],
        [MATRIX, MATRIX],
    ),
    "a frozen first factor": (
        lambda p, w, x: x @ w[0] + x @ w[1] @ p[0],
        FACTORS[1:],
        [(D, F), (D, RANK)],
        [MATRIX],
    ),
    "a teacher": (lambda p, w, x: x @ p[0] @ p[1] - x @ w[0], BODY, [(D, 3)], [MATRIX, HEAD]),
    "a frozen head": (lambda p, w, x: nn.gelu(x @ p[0]) @ w[0], BODY[:1], BODY[1:], [MATRIX]),
    "into a frozen model": (lambda p, w, x: rms(x @ p[0]) @ w[0], BODY[:1], BODY[1:], [MATRIX]),
    "a frozen critic": (
        lambda p, w, x: nn.relu(jnp.tanh(nn.relu(x @ p[0]) @ p[1]) @ w[0]) @ w[1],
        BODY,
        [(3, F), (F, 1)],
        [MATRIX, HEAD],
    ),
    "a graph": (propagated, BODY, [(T, T)], [MATRIX, HEAD]),
}


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize("name", CASES)
def test_a_model_with_fixed_arrays(name, where):
    forward, params, fixed, expected = CASES[name]
    assert list(kept(where, forward, shaped(*params), shaped(*fixed), X).values()) == expected


@pytest.mark.parametrize("batch", [(T, D), (1, T, D)])
def test_positions_added_to_a_single_example_are_no_weight(batch):
    def forward(p, w, x):
        return (x := x + p[0]) + nn.relu(rms(x) @ w) @ p[1]

    found = read(forward, shaped((T, D), (F, D)), *shaped((D, F), batch), scales=False)
    assert found["0"] == "embedding 0>1"


@pytest.mark.parametrize(
    "layer",
    [
        lambda n: linen.Dense(n, dot_general_cls=linen.Fp8DirectDotGeneralOp),
        lambda n: linen.SpectralNorm(linen.Dense(n)),
    ],
    ids=["fp8", "spectral norm"],
)
def test_flax_layers_whose_state_is_an_argument(layer):
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            for n in F, F, V:
                own = layer(n)
                options = {"update_stats": False} if isinstance(own, linen.SpectralNorm) else {}
                x = own(nn.relu(x), **options)
            return x

    state = jax.eval_shape(Model().init, KEY, X)
    params = state.pop("params")
    found = read(lambda p, state, x: Model().apply({"params": p, **state}, x), params, state, X)
    assert list(found.values()) == ["bias >0", MATRIX] * 2 + ["bias >0 free", HEAD]


def norm(v, axis=None):
    return jnp.sqrt(jnp.sum(v * v, axis, keepdims=True) + 1e-12)


# The layer, the shape of its gain, and the gain's scale that gives entries of 1 / sqrt(fan-in).
WEIGHT_NORMS = {
    "by column": (lambda x, v, g: x @ (g * v / norm(v, 0)), (D,), 1),
    "whole": (lambda x, v, g: x @ (v * (g / jnp.linalg.norm(v))), (), D**0.5),
    "by row": (lambda x, v, g: x @ (v / norm(v, 1) * g), (F, 1), (D / F) ** 0.5),
    "after the product": (lambda x, v, g: (x @ v) * (g / norm(v)[0]), (D,), D**0.5),
    "the gain last": (lambda x, v, g: (x @ v) / norm(v)[0] * g, (D,), D**0.5),
    "with constants": (lambda x, v, g: x @ (3 * g * (5 * v) / norm(5 * v, 0)) * 2, (D,), 1 / 6),
    "standardised": (lambda x, v, g: x @ (g * (v - v.mean(0)) / v.std(0)), (D,), F**-0.5),
    "as in an NFNet": (lambda x, v, g: x @ (g * v * lax.rsqrt(v.var(0) * F + 1e-4)), (D,), 1),
    "by an SVD": (lambda x, v, g: x @ (g * v / jnp.linalg.norm(v, 2)), (), 1),
    "spectral": (lambda x, v, g: x @ (g * spectral(v, np.ones(D))), (), 1),
}


@pytest.mark.parametrize("name", WEIGHT_NORMS)
@pytest.mark.parametrize("depth", [0, 6])
def test_the_factors_of_a_normalised_matrix_go_on_its_gain(name, depth):
    layer, shape, expected = WEIGHT_NORMS[name]

    def forward(p, x):
        x = x @ p[0]
        for _ in range(depth or 1):
            y = layer(nn.relu(x @ p[1]), p[2], p[3])
            x = x + y if depth else jnp.tanh(y)
        return x @ p[4]

    found = scales(forward, shaped((D, D), (D, F), (F, D), shape, (D, V)), X)
    assert found == pytest.approx([1, 1, 1, expected * (4 / depth if depth else 1), 8], 1e-5)


@pytest.mark.parametrize(("unit", "expected"), [(False, 8 / D**0.5), (True, 8)])
def test_a_normalised_head_starts_as_large_as_a_plain_one(unit, expected):
    def forward(p, x):
        x = x @ p[0]
        return (x / norm(x, -1) if unit else x) @ (p[2] * p[1] / norm(p[1], 0))

    assert scales(forward, shaped((D, D), (D, V), (V,)), X)[2] == pytest.approx(expected, 1e-5)


def test_a_normalised_matrix_with_no_gain_is_named_unless_a_norm_follows():
    def forward(p, x, after):
        return after(x @ p[0] @ (p[1] / norm(p[1]))) @ p[2]

    params = shaped((D, D), (D, F), (F, V))
    assert scales(forward, params, X, rms) == [1, 1, 8]
    with pytest.warns(UserWarning, match=f"normalised '1' by {F**0.5:.4g}"):
        scales(forward, params, X, nn.relu)


@pytest.mark.slow
@pytest.mark.parametrize("axis", [0, None], ids=["by column", "whole"])
@pytest.mark.parametrize("width", [32, 512])
def test_a_normalised_layer_keeps_the_size_of_its_input_at_any_width(axis, width):
    def layer(p, x):
        return x @ (p[1] * p[0] / norm(p[0], axis))

    params = [
        jnp.ones((width, width)),
        jnp.ones(() if axis is None else width),
        jnp.ones((width, 2)),
    ]
    x = jax.random.normal(KEY, (64, width))
    layout = mup.infer_layout(lambda p, x: layer(p, x) @ p[2], params, x)
    assert layer(mup.initialize(KEY, params, layout=layout), x).std() == pytest.approx(1, 0.1)
