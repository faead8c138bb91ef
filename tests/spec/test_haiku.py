import haiku as hk
import jax
import jax.numpy as jnp
import pytest

from tests.spec.reading import read, stacked, under

LINEAR = {"w": "hidden io", "b": "bias o"}
BLOCK = {"layer_norm/scale": "gain o", "layer_norm/offset": "bias o"} | under("linear", LINEAR)
for name in ("query", "key", "value", "linear"):
    BLOCK |= under(f"multi_head_attention/{name}", LINEAR)


def shapes(forward, x):
    return jax.eval_shape(hk.transform_with_state(forward).init, jax.random.key(0), x)[0]


def block(x):
    y = hk.LayerNorm(-1, True, True)(x)
    return hk.Linear(16)(x + hk.MultiHeadAttention(2, 8, w_init=jnp.zeros)(y, y, y))


@pytest.mark.parametrize("scanned", [False, True])
def test_a_transformer(scanned):
    def forward(tokens):
        x = hk.Embed(50, 16)(tokens) + hk.get_parameter("pos_embs", (5, 16), init=jnp.zeros)
        return hk.Linear(50)((hk.layer_stack(3, name="body")(block) if scanned else block)(x))

    expected = {"embed/embeddings": "embedding io", "~/pos_embs": "embedding io"}
    expected |= under("body", stacked(BLOCK)) if scanned else BLOCK | under("linear_1", LINEAR)
    expected |= under("linear", {"w": "head io", "b": "bias o"})
    assert read(shapes(forward, jnp.zeros((1, 5), int))) == expected


def test_convolutions_and_padded_norms():
    def forward(x):
        x = hk.BatchNorm(True, True, 0.9)(hk.Conv2D(8, 3)(x), is_training=True)
        return hk.Conv2DTranspose(6, 2)(hk.DepthwiseConv2D(1, 3)(x))

    assert read(shapes(forward, jnp.zeros((1, 6, 6, 3)))) == {
        **under("batch_norm", {"scale": "gain oooo", "offset": "bias oooo"}),
        **under("conv2_d", {"w": "hidden iiio", "b": "bias o"}),
        **under("conv2_d_transpose", {"w": "hidden iioi", "b": "bias o"}),
        **under("depthwise_conv2_d", {"w": "gain iiio", "b": "bias o"}),
    }
