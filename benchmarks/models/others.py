"""Models of `diffusers`, `penzai`, `pdequinox` and `eqxvision`."""

# Only `make models` installs these packages.
# pyright: reportMissingImports=false

import importlib
import sys
from typing import Any
from unittest import mock

import jax
import numpy as np

from benchmarks.models.expect import (
    CLASSES,
    FROZEN,
    INNER,
    LAYERS,
    SET_VALUE,
    TOKENS,
    VOCABULARY,
    WIDTH,
    Model,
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

KEY = jax.random.key(0)


def unet() -> Model:
    """Stable Diffusion's U-Net. Each transformer is a stream of its own inside a branch."""
    from diffusers import FlaxUNet2DConditionModel

    last = "(resnets_./conv2|proj_out)"
    table = {
        "down_blocks_0/.*to_q/kernel|up_blocks_1/.*to_q/kernel": hidden(scale=query(8)),
        "mid_block/.*to_q/kernel": hidden(scale=query(16)),
        **dense("(to_out_0|net_2)", branch(3)),
        "mid_block/.*net_0/proj/kernel": hidden(pieces=(256, 256)),
        "net_0/proj/kernel": hidden(pieces=(128, 128)),
        **dense(f"down_blocks_0/.*{last}", branch(2), "iiio"),
        **dense(f"mid_block/.*{last}", branch(3), "iiio"),
        "conv_out/kernel": head("iiio"),
        "conv_out/bias": SET_VALUE,
        "(to_[kv]|linear_[12]|time_emb_proj)/kernel": hidden(),
        "kernel": hidden("iiio"),
        "bias": bias(),
        "scale": gain(),
    }
    model = FlaxUNet2DConditionModel(
        sample_size=8,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        block_out_channels=(32, 64),
        layers_per_block=1,
        attention_head_dim=4,
        cross_attention_dim=20,
    )

    def forward(params: Any, *inputs: Any) -> Any:
        return model.apply({"params": params}, *inputs).sample

    inputs = noise(2, 4, 8, 8), np.array([3, 700], np.int32), noise(2, 7, 20)
    return Model(forward, lambda: model.init_weights(KEY), inputs, table)


def penzai() -> Model:
    """A scanned transformer with named axes, a soft cap and a tied table."""
    from penzai import pz
    from penzai.models.transformer.variants import llamalike_common as llama

    table = {
        "embeddings": embedding(scale=WIDTH**-0.5),
        "query.weights": hidden("siooo", query(10)),
        "(key|value).weights": hidden("sioo"),
        "output.weights": hidden("siiio", branch(2 * LAYERS)),
        "(gating|value)_linear.weights": hidden("sio"),
        "out_linear.weights": hidden("sio", branch(2 * LAYERS)),
        "final_norm/scale.weights": gain(scale=tied(WIDTH, WIDTH**-0.5)),
        "scale.weights": gain("so"),
    }
    config = llama.LlamalikeTransformerConfig(
        num_kv_heads=2,
        query_head_multiplier=4,
        embedding_dim=WIDTH,
        projection_dim=10,
        mlp_hidden_dim=INNER,
        num_decoder_blocks=LAYERS,
        vocab_size=VOCABULARY,
        mlp_variant="geglu_approx",
        tie_embedder_and_logits=True,
        attn_logits_soft_cap=50.0,
        use_layer_stack=True,
    )
    model, params = pz.unbind_params(llama.build_llamalike_transformer(config, KEY), freeze=True)

    def forward(params: Any, tokens: Any) -> Any:
        logits = pz.bind_variables(model, params)(pz.nx.wrap(tokens, "batch", "seq"))
        return logits.unwrap("batch", "seq", "vocabulary")

    return Model(forward, lambda: params, (TOKENS,), table, [x.label for x in params])


def _equinox(model: Any, forward: Any, inputs: Any, table: Any) -> Model:
    import equinox as eqx

    arrays, rest = eqx.partition(model, eqx.is_array)

    def batched(arrays: Any, inputs: Any) -> Any:
        return jax.vmap(lambda x: forward(eqx.combine(arrays, rest), x))(inputs)

    return Model(batched, lambda: arrays, (inputs,), table)


def fno() -> Model:
    """A Fourier neural operator: a complex matrix for each mode, kept as two real arrays."""
    from pdequinox.arch import ClassicFNO

    table = {
        "weights_(real|imag)": hidden("soiss"),
        "projection/weight": head("oiii"),
        "projection/bias": bias("ooo", constrained=False),
        "weight": hidden("oiii"),
        "bias": bias("ooo"),
    }
    model = ClassicFNO(2, 3, 5, hidden_channels=WIDTH, num_modes=(4, 6), num_blocks=LAYERS, key=KEY)
    return _equinox(model, lambda model, x: model(x), noise(2, 3, 16, 16), table)


def swin() -> Model:
    """Attention in shifted windows, in two stages, with channels first and integer leaves."""
    # The package imports a module that Equinox no longer has, for a batch norm that Swin lacks.
    equinox: Any = importlib.import_module("equinox")
    equinox.experimental = sys.modules["equinox.experimental"] = mock.MagicMock()
    from eqxvision.models import SwinTransformer

    table = {
        "relative_position_index": FROZEN,
        "relative_position_bias_table": embedding(constrained=False),
        "features/layers/1/.*qkv/weight": hidden("oi", (query(12), 1, 1), pieces=(24,) * 3),
        "features/layers/3/.*qkv/weight": hidden("oi", (query(12), 1, 1), pieces=(48,) * 3),
        "qkv/bias": bias(scale=query(12)),
        "features/layers/1/.*(proj|fc2)/weight": hidden("oi", branch(2 * 3)),
        "features/layers/1/.*(proj|fc2)/bias": bias(scale=branch(2 * 3)),
        "features/layers/3/.*(proj|fc2)/weight": hidden("oi", branch(2 * 4)),
        "features/layers/3/.*(proj|fc2)/bias": bias(scale=branch(2 * 4)),
        "layers/0/layers/0/weight": hidden("oiii"),
        "layers/0/layers/0/bias": bias("ooo"),
        "(fc1|reduction)/weight": hidden("oi"),
        "head/weight": head("oi"),
        "head/bias": SET_VALUE,
        "weight": gain(),
        "bias": bias(),
    }
    model = SwinTransformer([2, 2], 24, [3, 4], [2, 4], [4, 4], num_classes=CLASSES, key=KEY)
    return _equinox(model, lambda model, x: model(x, key=KEY), noise(2, 3, 32, 32), table)
