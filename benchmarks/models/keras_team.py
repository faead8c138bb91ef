"""Models of `keras` and `keras-hub`. The layout is inferred from a bare list of arrays."""

# Only `make models` installs these packages.
# pyright: reportMissingImports=false

from typing import Any

import keras
import numpy as np
from keras_hub import models

from benchmarks.models.expect import (
    CLASSES,
    INNER,
    LAYERS,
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
    norm,
    query,
    tied,
)

EXPERTS = 5
BRANCH = branch(2 * LAYERS)
SIZES = {
    "vocabulary_size": VOCABULARY,
    "num_layers": LAYERS,
    "hidden_dim": WIDTH,
    "intermediate_dim": INNER,
}
MIXTURE = SIZES | {"num_query_heads": 6, "num_key_value_heads": 2, "num_experts": EXPERTS}
TEXT = {"token_ids": TOKENS, "padding_mask": np.ones_like(TOKENS)}
IMAGES = {"weights": None, "input_shape": (64, 64, 3), "classes": CLASSES}
ATTENTION = {
    "/embeddings": embedding(),
    "(query|key|value)/kernel": hidden("ioo"),
    "attention_output/kernel": hidden("iio", BRANCH),
    "layernorm/scale": gain(),
}


def _model(model: Any, inputs: Any, table: Table) -> Model:
    def forward(params: list[Any], others: list[Any], inputs: Any) -> Any:
        return model.stateless_call(params, others, inputs, training=True)[0]

    params = [variable.value for variable in model.trainable_variables]
    others = [variable.value for variable in model.non_trainable_variables]
    names = [variable.path for variable in model.trainable_variables]
    return Model(forward, lambda: params, (others, inputs), table, names)


def mixtral() -> Model:
    """Experts that are all computed, and then weighted by the router."""
    table = {
        "query/kernel": hidden("ioo", query(8)),
        "gate_dense/kernel": hidden(),
        "expert_feedforward_(gate|intermediate)_dense": (
            hidden("sio"),
            hidden("oio", pieces=(INNER,) * EXPERTS),
        ),
        "expert_feedforward_output_dense": hidden("sio", BRANCH),
        "reverse_embeddings": head(),
        **ATTENTION,
    }
    return _model(models.MixtralCausalLM(models.MixtralBackbone(**MIXTURE)), TEXT, table)


def qwen3_moe() -> Model:
    """Norms on queries and keys, experts with a fused gate and up, and a tied table."""
    table = {
        "query_dense_layernorm/scale": gain(scale=query(10)),
        "gate_dense/kernel": hidden(),
        "expert_feedforward_gate_dense": (
            hidden("sio", pieces=(28, 28)),
            hidden("oio", pieces=(28,) * 2 * EXPERTS),
        ),
        "expert_feedforward_output_dense": hidden("sio", BRANCH),
        "sequence_output_layernorm/scale": gain(scale=tied(WIDTH)),
        **ATTENTION,
    }
    backbone = models.Qwen3MoeBackbone(
        **MIXTURE, moe_intermediate_dim=28, head_dim=10, top_k=2, tie_word_embeddings=True
    )
    return _model(models.Qwen3MoeCausalLM(backbone), TEXT, table)


def gpt_oss() -> Model:
    """Attention sinks, and experts whose gate and up alternate column by column."""
    table = {
        "query/kernel": hidden("ioo", query(10)),
        "query/bias": bias("oo", query(10)),
        "(key|value)/bias": bias("oo"),
        "attention_output/bias": bias(scale=BRANCH),
        "(sinks|router_dense/bias)": SET_VALUE,
        "router_dense/kernel": hidden(),
        "gate_up_proj": hidden("sio", pieces=(INNER, INNER), interleave=INNER),
        "gate_up_proj_bias": bias("so"),
        "down_proj": hidden("sio", BRANCH),
        "down_proj_bias": bias("so", BRANCH),
        "reverse_embeddings": head(),
        **ATTENTION,
    }
    return _model(models.GptOssCausalLM(models.GptOssBackbone(**MIXTURE, head_dim=10)), TEXT, table)


def gpt_neox() -> Model:
    """A fused QKV of shape (d, heads, 3 × size). A layer adds to the stream once, as in GPT-J."""
    table = {
        "/embeddings": embedding(),
        "query_key_value/kernel": hidden(
            "ioo", (query(12), 1, 1), pieces=(WIDTH,) * 3, interleave=4
        ),
        "query_key_value/bias": bias("oo", query(12)),
        **dense("(attention_output|output_dense)", branch(LAYERS)),
        **dense("intermediate_dense", 1),
        **norm("^layer_norm", tied(WIDTH)),
        **norm("_layer_norm"),
    }
    backbone = models.GPTNeoXBackbone(**SIZES, num_heads=4, rotary_percentage=0.5)
    return _model(models.GPTNeoXCausalLM(backbone), TEXT, table)


def convnext() -> Model:
    """Depthwise convolutions written as groups of one channel, and layer scales."""
    table = {
        "depthwise_conv/kernel": gain("iiio"),
        r"(stem_conv|downsampling_conv_\d)/kernel": hidden("iiio"),
        "pointwise_conv_[12]/kernel": hidden(),
        "stage_[013]_.*layer_scale/.*": gain(scale=branch(3)),
        "stage_2_.*layer_scale/.*": gain(scale=branch(9)),
        "head_dense/kernel": head(),
        "head_dense/bias": SET_VALUE,
        "(bias|beta)": bias(),
        "gamma": gain(),
    }
    return _model(keras.applications.ConvNeXtTiny(**IMAGES), noise(2, 64, 64, 3), table)


def mobilenet_v2() -> Model:
    """Batch norms in training, and streams of 1, 2, 3, 2 and 2 branches."""
    table = {
        "depthwise/kernel": gain("iioo"),
        "predictions/kernel": head(),
        "predictions/bias": SET_VALUE,
        "kernel": hidden("iiio"),
        **norm("block_(4|5|11|12|14|15)_project_BN", branch(2)),
        **norm("block_[789]_project_BN", branch(3)),
        **norm("(BN|bn|bn_Conv1)"),
    }
    return _model(keras.applications.MobileNetV2(alpha=0.5, **IMAGES), noise(2, 64, 64, 3), table)


def deberta() -> Model:
    """Logits that sum three products, two of them with a normed table of relative positions."""
    scale = query(12, (3 * 12) ** -0.5)
    table = {
        "(embeddings|rel_embedding)": embedding(),
        "query/kernel": hidden("ioo", scale),
        "query/bias": bias("oo", scale),
        "(key|value)/kernel": hidden("ioo"),
        "(key|value)/bias": bias("oo"),
        **dense("(attention_output|output_dense)", BRANCH),
        **dense("intermediate_dense", 1),
        **norm("layer_norm"),
    }
    model = models.DebertaV3Backbone(**SIZES, num_heads=4, max_sequence_length=20, bucket_size=8)
    return _model(model, TEXT, table)


def fnet() -> Model:
    """A Fourier transform in place of attention, which leaves one trained branch in a layer."""
    table = {
        "embeddings": embedding(),
        **dense("output_dense", branch(LAYERS)),
        **dense("(intermediate_dense|projection)", 1),
        "pooled_dense/kernel": head(),
        "pooled_dense/bias": SET_VALUE,
        **norm("layer_norm"),
    }
    model = models.FNetBackbone(**SIZES, max_sequence_length=20)
    return _model(model, {"token_ids": TOKENS, "segment_ids": TOKENS % 2}, table)


def efficientnet_v2() -> Model:
    """Streams of 1, 1, 2, 4 and 7 branches under stochastic depth, with squeeze and excitation."""
    table = {
        **norm("block4[b-c]_project_bn", branch(2)),
        **norm("block5[b-e]_project_bn", branch(4)),
        **norm("block6[b-h]_project_bn", branch(7)),
        **norm("bn"),
        "dwconv2/kernel": gain("iioi"),
        "se_reduce/bias": bias(),
        "(se_expand|predictions)/bias": SET_VALUE,
        "predictions/kernel": head(),
        "kernel": hidden("iiio"),
    }
    model = keras.applications.EfficientNetV2B0(**IMAGES)
    return _model(model, noise(2, 64, 64, 3), table)
