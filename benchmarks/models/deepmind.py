"""Models of Google DeepMind's `gemma`, `recurrentgemma` and `dm-haiku`."""

# Only `make models` installs these packages.
# pyright: reportMissingImports=false

from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
from flax import linen as nn
from gemma import layers, modules
from recurrentgemma import jax as recurrent

from benchmarks.models.expect import (
    CLASSES,
    INNER,
    LAYERS,
    POSITIONS,
    SET_VALUE,
    TOKENS,
    VOCABULARY,
    WIDTH,
    Model,
    Table,
    bias,
    branch,
    dense,
    embedding,
    gain,
    head,
    hidden,
    noise,
    query,
    tied,
)

HEADS, HEAD_SIZE = 6, 10
BRANCH = branch(2 * LAYERS)


def _gemma(table: Table, logit_cap: float | None = None, **block: Any) -> Model:
    # The package's own loop over its blocks cannot be imported without TensorFlow.
    class Gemma(nn.Module):
        @nn.compact
        def __call__(self, tokens: jax.Array) -> jax.Array:
            embedder = modules.Embedder(VOCABULARY, WIDTH)
            x, causal = embedder.encode(tokens), POSITIONS[:, :, None] >= POSITIONS[:, None]
            sizes = {"embed_dim": WIDTH, "head_dim": HEAD_SIZE, "hidden_dim": INNER}
            for _ in range(LAYERS):
                _, x = modules.Block(
                    HEADS,
                    use_post_attn_norm=True,
                    use_post_ffw_norm=True,
                    attn_type=modules.AttentionType.LOCAL_SLIDING,
                    sliding_window_size=5,
                    **sizes | block,
                )(x, POSITIONS, None, causal)
            logits = embedder.decode(layers.RMSNorm(name="final_norm")(x))
            return jnp.tanh(logits / logit_cap) * logit_cap if logit_cap else logits

    table = {
        **table,
        "input_embedding": embedding(scale=WIDTH**-0.5),
        "attn_vec_einsum/w": hidden("iio"),
        "mlp/linear": hidden(),
        "(pre_attention|pre_ffw)_norm/scale": gain(offset=1),
        "(post_attention|post_ffw)_norm/scale": gain(scale=BRANCH, offset=1),
        "final_norm/scale": gain(scale=tied(WIDTH, WIDTH**-0.5), offset=1),
    }
    return Model(Gemma().apply, lambda: Gemma().init(jax.random.key(0), TOKENS), (TOKENS,), table)


def gemma2() -> Model:
    """A QKV of shape (3, heads, d, size), capped logits, and a norm at the end of each branch."""
    factor = (WIDTH // HEADS) ** -0.5
    scales, pieces = (query(HEAD_SIZE, factor), 1, 1), (HEADS * HEAD_SIZE,) * 3
    table = {
        "qkv_einsum/w": hidden("ooio", scales, pieces=pieces),
        "gating_einsum": hidden("oio", pieces=(INNER, INNER)),
    }
    return _gemma(
        table,
        logit_cap=30.0,
        num_kv_heads=HEADS,
        query_pre_attn_scalar=factor,
        transpose_gating_einsum=False,
        attn_logits_soft_cap=50.0,
    )


def gemma3() -> Model:
    """Grouped queries with a fused key and value, and 1 + g norms on queries and keys."""
    table = {
        "q_einsum/w": hidden("oio"),
        "kv_einsum/w": hidden("ooio", pieces=(2 * HEAD_SIZE,) * 2),
        "query_norm/scale": gain(scale=query(HEAD_SIZE), offset=1),
        "key_norm/scale": gain(offset=1),
        "gating_einsum": hidden("ooi", pieces=(INNER, INNER)),
    }
    return _gemma(
        table,
        num_kv_heads=2,
        query_pre_attn_scalar=HEAD_SIZE**-0.5,
        transpose_gating_einsum=True,
        use_qk_norm=True,
    )


def griffin() -> Model:
    """A gated recurrence, block-diagonal gates, and a convolution written as shifted products."""
    # The model rounds √d to bfloat16, which leaves 6 exact.
    width = 36
    table = {
        "input_embedding": embedding(scale=1 / 6),
        "pre_norm/scale": gain(offset=1),
        "final_norm/scale": gain(scale=tied(width, 1 / 6), offset=1),
        "conv_1d/w": gain("io"),
        "conv_1d/b": bias(),
        # Its softplus multiplies a gate.
        "a_param": (SET_VALUE, gain(constrained=False)),
        "(a|input)_gate/w": hidden("sio"),
        "(a|input)_gate/b": (bias("so", constrained=False), bias("oo", constrained=False)),
        **dense("linear_[xy]", 1),
        "proj_q/kernel": hidden(scale=query(12)),
        "proj_[kv]/kernel": hidden(),
        "ffw_up/w": hidden("oio", pieces=(INNER, INNER)),
        "ffw_up/b": bias("oooo"),
        **dense("(linear_out|proj_final|ffw_down)", BRANCH),
    }
    kinds = recurrent.TemporalBlockType
    config = recurrent.GriffinConfig(
        vocab_size=VOCABULARY,
        width=width,
        mlp_expanded_width=INNER,
        num_heads=3,
        block_types=(kinds.RECURRENT, kinds.RECURRENT, kinds.ATTENTION),
        embeddings_scale_by_sqrt_dim=True,
        attention_window_size=5,
        logits_soft_cap=30.0,
        lru_width=30,
    )
    model = recurrent.Griffin(config)

    def forward(params: Any, tokens: jax.Array, positions: jax.Array) -> jax.Array:
        return model.apply(params, tokens, positions, return_cache=False)[0]

    args = jnp.asarray(TOKENS), jnp.asarray(POSITIONS)
    return Model(forward, lambda: model.init(jax.random.key(0), *args), args, table)


def resnet_v2() -> Model:
    """Branches that end in a convolution. Shortcuts leave streams of 3, 4, 1 and 0 of them."""
    table = {
        "group_0/.*/conv_1/w": hidden("iiio", branch(3)),
        "group_1/.*block_[1-4]/.*conv_1/w": hidden("iiio", branch(4)),
        "logits/w": head(),
        "logits/b": SET_VALUE,
        "/w": hidden("iiio"),
        "scale": gain("oooo"),
        "offset": bias("oooo"),
    }

    @hk.without_apply_rng
    @hk.transform_with_state
    def net(images: jax.Array) -> jax.Array:
        return hk.nets.ResNet(
            (3, 5, 2, 1),
            CLASSES,
            resnet_v2=True,
            bottleneck=False,
            channels_per_group=(64, 24, 40, 56),
            use_projection=(False, True, True, True),
        )(images, is_training=True)

    key, images = jax.random.key(0), noise(2, 64, 64, 3)
    _, statistics = jax.eval_shape(net.init, key, images)
    return Model(
        lambda *args: net.apply(*args)[0],
        lambda: net.init(key, images)[0],
        (statistics, images),
        table,
    )
