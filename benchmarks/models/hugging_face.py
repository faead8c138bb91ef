"""The Flax models of Hugging Face's `transformers`."""

# Only `make models` installs these packages.
# pyright: reportMissingImports=false

import dataclasses
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import transformers as hf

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

HEADS = 4
QUERY, BRANCH = query(WIDTH // HEADS), branch(2 * LAYERS)
SIZES = {"hidden_size": WIDTH, "num_hidden_layers": LAYERS, "num_attention_heads": HEADS}
TEXT = SIZES | {"vocab_size": VOCABULARY, "intermediate_size": INNER, "max_position_embeddings": 50}
PLAIN = {"kernel": hidden(), "bias": bias(), "scale": gain()}
CLASSIFIER = {"classifier(/1)?/kernel": head(), "classifier(/1)?/bias": SET_VALUE}
PATCHES = {"(cls_token|position_embeddings)": embedding("iio"), "projection/kernel": hidden("iiio")}


def _model(kind: Any, config: Any, table: Table, **inputs: Any) -> Model:
    model = kind(config, _do_init=False)

    def forward(params: Any, inputs: dict[str, Any]) -> Any:
        outputs = model(**inputs, params=params)
        return [value for name, value in outputs.items() if "logits" in name]

    def init() -> Any:
        return model.init_weights(jax.random.key(0), model.input_shape)

    return Model(forward, init, (inputs or {"input_ids": TOKENS},), table)


def _convolutional(kind: Any, config: Any, table: Table) -> Model:
    """Batch statistics are an input, since no optimizer should see them."""
    model = kind(config, input_shape=(1, 64, 64, 3), _do_init=False)

    def forward(params: Any, statistics: Any, images: Any) -> Any:
        return model(images, params={"params": params, "batch_stats": statistics}).logits

    def init() -> Any:
        return model.init_weights(jax.random.key(0), model.input_shape)["params"]

    statistics = model.params_shape_tree["batch_stats"]
    table = {**table, **CLASSIFIER, "kernel": hidden("iiio"), **norm("normalization")}
    return Model(forward, init, (statistics, noise(2, 3, 64, 64)), table)


def gpt2() -> Model:
    """Kernels stored as (out, in), one of them square, and a fused QKV."""
    table = {
        "(wte|wpe)/embedding": embedding(),
        "c_attn/kernel": hidden("oi", (QUERY, 1, 1), pieces=(WIDTH,) * 3),
        "c_attn/bias": bias(scale=QUERY),
        **dense("c_proj", BRANCH, "oi"),
        **dense("c_fc", 1, "oi"),
        **norm("ln_[12]"),
        **norm("ln_f", tied(WIDTH)),
    }
    return _model(hf.FlaxGPT2LMHeadModel, hf.GPT2Config(**TEXT, n_inner=INNER), table)


def gptj() -> Model:
    """Attention and the MLP are summed first, so a layer adds to the stream once."""
    table = {
        "wte/embedding": embedding(),
        "q_proj/kernel": hidden(scale=QUERY),
        "out_proj/kernel": hidden(scale=branch(LAYERS)),
        **dense("fc_out", branch(LAYERS)),
        "lm_head/kernel": head(),
        "lm_head/bias": SET_VALUE,
        **PLAIN,
    }
    config = hf.GPTJConfig(**TEXT, n_inner=INNER, rotary_dim=4)
    return _model(hf.FlaxGPTJForCausalLM, config, table)


def llama() -> Model:
    """Grouped queries, and a head of its own."""
    table = {
        "embed_tokens/embedding": embedding(),
        "q_proj/kernel": hidden(scale=QUERY),
        "(k|v|gate|up)_proj/kernel": hidden(),
        "(o|down)_proj/kernel": hidden(scale=BRANCH),
        "norm/weight": gain(),
        "lm_head/kernel": head(),
    }
    return _model(hf.FlaxLlamaForCausalLM, hf.LlamaConfig(**TEXT, num_key_value_heads=2), table)


def gemma() -> Model:
    """A tied table that is multiplied by √d, and gains used as 1 + g."""
    table = {
        "embed_tokens/embedding": embedding(scale=WIDTH**-0.5),
        "q_proj/kernel": hidden(scale=query(20)),
        "(k|v|gate|up)_proj/kernel": hidden(),
        "(o|down)_proj/kernel": hidden(scale=BRANCH),
        "layernorm/weight": gain(offset=1),
        "model/norm/weight": gain(scale=tied(WIDTH, WIDTH**-0.5), offset=1),
    }
    config = hf.GemmaConfig(**TEXT, num_key_value_heads=1, head_dim=20, hidden_activation="gelu")
    return _model(hf.FlaxGemmaForCausalLM, config, table)


def bloom() -> Model:
    """A fused QKV laid out as (heads, 3, size)."""
    table = {
        "word_embeddings/embedding": embedding(),
        "query_key_value/kernel": hidden(
            "io", (QUERY, 1, 1), pieces=(WIDTH,) * 3, interleave=HEADS
        ),
        "query_key_value/bias": bias(scale=QUERY),
        **dense("(self_attention/dense|dense_4h_to_h)", BRANCH),
        **norm("ln_f", tied(WIDTH)),
        **PLAIN,
    }
    return _model(hf.FlaxBloomForCausalLM, hf.BloomConfig(**TEXT), table)


def bert() -> Model:
    """Norms after each addition, and two outputs: tied logits, and a head after the pooler."""
    table = {
        "embeddings/embedding": embedding(),
        **dense("query", QUERY),
        **dense("output/dense", BRANCH),
        **norm("transform/LayerNorm", tied(WIDTH)),
        "seq_relationship/kernel": head(),
        "(predictions|seq_relationship)/bias": SET_VALUE,
        **PLAIN,
    }
    return _model(hf.FlaxBertForPreTraining, hf.BertConfig(**TEXT), table)


def roberta() -> Model:
    """A square layer before the head, and a table of token types with one row."""
    table = {
        # Flax broadcasts such a table with no look-up. A bias has the same norm and step.
        "token_type_embeddings/embedding": (embedding(), bias("oo")),
        "embeddings/embedding": embedding(),
        **dense("query", QUERY),
        **dense("output/dense", BRANCH),
        "classifier/out_proj/kernel": head(),
        "classifier/out_proj/bias": SET_VALUE,
        **PLAIN,
    }
    config = hf.RobertaConfig(**TEXT, num_labels=CLASSES, type_vocab_size=1)
    return _model(hf.FlaxRobertaForSequenceClassification, config, table)


def t5() -> Model:
    """Two streams, attention logits with no factor, and tied logits divided by √d."""
    table = {
        "shared/embedding": embedding(),
        "relative_attention_bias/embedding": embedding(constrained=False),
        "q/kernel": hidden(scale=query(10, factor=1)),
        "(k|v|wi)/kernel": hidden(),
        "^encoder/.*/w?o/kernel": hidden(scale=branch(2 * 2)),
        "^decoder/.*/w?o/kernel": hidden(scale=branch(3 * 3)),
        "decoder/final_layer_norm/weight": gain(scale=tied(WIDTH, factor=WIDTH**-0.5)),
        "layer_norm/weight": gain(),
    }
    config = hf.T5Config(VOCABULARY, WIDTH, 10, INNER, 2, num_decoder_layers=3, num_heads=HEADS)
    inputs = {"input_ids": TOKENS, "decoder_input_ids": TOKENS[:, :5]}
    # The model calls `jnp.clip(x, a_max=...)`, an argument that JAX 0.10 no longer has.
    old_clip = mock.patch.object(jnp, "clip", lambda x, a_max: jnp.minimum(x, a_max))
    model = old_clip(_model)(hf.FlaxT5ForConditionalGeneration, config, table, **inputs)
    return dataclasses.replace(model, forward=old_clip(model.forward), init=old_clip(model.init))


def whisper() -> Model:
    """Convolutions over sound, and a fixed table of positions under `stop_gradient`."""
    table = {
        "encoder/embed_positions/embedding": FROZEN,
        "embedding": embedding(),
        "conv[12]/kernel": hidden("iio"),
        **dense("q_proj", QUERY),
        **dense("model/encoder/.*/(out_proj|fc2)", branch(2 * 2)),
        **dense("model/decoder/.*/(out_proj|fc2)", branch(3 * 3)),
        **norm("decoder/layer_norm", tied(WIDTH)),
        **PLAIN,
    }
    config = hf.WhisperConfig(
        vocab_size=VOCABULARY,
        num_mel_bins=13,
        d_model=WIDTH,
        encoder_layers=2,
        decoder_layers=3,
        encoder_attention_heads=HEADS,
        decoder_attention_heads=HEADS,
        encoder_ffn_dim=INNER,
        decoder_ffn_dim=INNER,
        max_source_positions=9,
        max_target_positions=20,
    )
    inputs = {"input_features": noise(2, 13, 18), "decoder_input_ids": TOKENS}
    return _model(hf.FlaxWhisperForConditionalGeneration, config, table, **inputs)


def vit() -> Model:
    """A class token, and a table of positions that is added whole."""
    table = {**PATCHES, **dense("query", QUERY), **dense("output/dense", BRANCH), **CLASSIFIER}
    config = hf.ViTConfig(
        **SIZES, intermediate_size=INNER, image_size=20, patch_size=5, num_labels=CLASSES
    )
    images = noise(2, 3, 20, 20)
    return _model(hf.FlaxViTForImageClassification, config, table | PLAIN, pixel_values=images)


def dinov2() -> Model:
    """Positions interpolated to another image size, a fused SwiGLU, and layer scales."""
    table = {
        **PATCHES,
        "mask_token": FROZEN,
        **dense("query", QUERY),
        "weights_in/kernel": hidden(pieces=(128, 128)),
        # The Flax port multiplies by `layerscale_value` twice.
        "lambda1": gain(scale=BRANCH / 0.5**2),
        **CLASSIFIER,
        **PLAIN,
    }
    sizes = SIZES | {"image_size": 20, "patch_size": 5, "num_labels": CLASSES}
    config = hf.Dinov2Config(**sizes, use_swiglu_ffn=True, layerscale_value=0.5)
    images = noise(2, 3, 15, 15)
    return _model(hf.FlaxDinov2ForImageClassification, config, table, pixel_values=images)


def resnet() -> Model:
    """Each stage starts with a projection shortcut, which leaves streams of 3, 4 and 1 branches."""
    table = {
        **norm("stages/0/layers/[1-3]/layer/2/normalization", branch(3)),
        **norm("stages/1/layers/[1-4]/layer/2/normalization", branch(4)),
    }
    config = hf.ResNetConfig(3, 12, [24, 40, 56], [4, 5, 2], num_labels=CLASSES)
    return _convolutional(hf.FlaxResNetForImageClassification, config, table)


def regnet() -> Model:
    """Convolutions in groups of 8 channels, and squeeze-and-excitation gates."""
    table = {
        "stages/0/.*/layer/1/convolution/kernel": hidden("iiio", pieces=(8,) * 3),
        "stages/1/.*/layer/1/convolution/kernel": hidden("iiio", pieces=(8,) * 5),
        "attention/0/bias": bias(),
        "attention/2/bias": SET_VALUE,
        **norm("stages/0/layers/[1-3]/layer/3/normalization", branch(3)),
        **norm("stages/1/layers/[1-4]/layer/3/normalization", branch(4)),
    }
    config = hf.RegNetConfig(3, 12, [24, 40], [4, 5], groups_width=8, num_labels=CLASSES)
    return _convolutional(hf.FlaxRegNetForImageClassification, config, table)


def clip() -> Model:
    """Two towers of different depths, whose normalised outputs meet under a temperature."""
    table = {
        "class_embedding": bias(),
        "patch_embedding/kernel": hidden("iiio"),
        "embedding": embedding(),
        **dense("q_proj", QUERY),
        **dense("text_model/.*/(out_proj|fc2)", BRANCH),
        **dense("vision_model/.*/(out_proj|fc2)", branch(2 * 4)),
        "(visual|text)_projection/kernel": head(),
        "logit_scale": bias("", constrained=False),
        **PLAIN,
    }
    vision = SIZES | {"num_hidden_layers": 4, "intermediate_size": INNER, "image_size": 20}
    config = hf.CLIPConfig(TEXT, vision | {"patch_size": 5}, projection_dim=24)
    inputs = {"input_ids": TOKENS, "pixel_values": noise(2, 3, 20, 20)}
    return _model(hf.FlaxCLIPModel, config, table, **inputs)


def albert() -> Model:
    """One layer that is applied three times, and a narrow table that is tied to the logits."""
    table = {
        "embeddings/embedding": embedding(),
        **dense("query", QUERY),
        **dense("(attention/dense|ffn_output)", BRANCH),
        **norm("predictions/LayerNorm", tied(20)),
        "sop_classifier/classifier/kernel": head(),
        "(predictions|classifier)/bias": SET_VALUE,
        **PLAIN,
    }
    return _model(hf.FlaxAlbertForPreTraining, hf.AlbertConfig(**TEXT, embedding_size=20), table)


def beit() -> Model:
    """Tables of relative positions on the attention logits, and layer scales."""
    table = {
        "cls_token": embedding("iio"),
        "projection/kernel": hidden("iiio"),
        "relative_position_bias_table": embedding(constrained=False),
        **dense("query", QUERY),
        "lambda_[12]": gain(scale=BRANCH),
        **CLASSIFIER,
        **PLAIN,
    }
    sizes = SIZES | {"image_size": 20, "patch_size": 5, "num_labels": CLASSES}
    both = {"use_relative_position_bias": True, "use_shared_relative_position_bias": True}
    config = hf.BeitConfig(**sizes, **both, intermediate_size=INNER)
    return _model(
        hf.FlaxBeitForImageClassification, config, table, pixel_values=noise(2, 3, 20, 20)
    )


def wav2vec2() -> Model:
    """A convolution that is normalised for each of its taps, and a codebook in two groups."""
    last, taps = branch(2 * LAYERS + 1), 6
    table = {
        "weight_v": hidden("oii", pieces=(WIDTH // 2,) * 2),
        "weight_g": gain("ooo", last * (WIDTH / taps) ** 0.5),
        "pos_conv_embed/conv/bias": bias(scale=last),
        "codevectors": embedding("iio"),
        "conv/kernel": hidden("iio"),
        **dense("q_proj", QUERY),
        **dense("(out_proj|output_dense)", last),
        "project_(q|hid)/kernel": head(),
        "(project_q|project_hid|weight_proj)/bias": SET_VALUE,
        "masked_spec_embed": bias(),
        **PLAIN,
    }
    config = hf.Wav2Vec2Config(
        **SIZES,
        intermediate_size=INNER,
        conv_dim=(12, 20),
        conv_kernel=(10, 3),
        conv_stride=(5, 2),
        num_conv_pos_embeddings=taps,
        num_conv_pos_embedding_groups=2,
        num_codevectors_per_group=9,
        codevector_dim=28,
        proj_codevector_dim=16,
        do_stable_layer_norm=True,
        feat_extract_norm="layer",
    )
    model, key = hf.FlaxWav2Vec2ForPreTraining(config, _do_init=False), jax.random.key(0)

    def forward(params: Any, sound: Any, masked: Any) -> Any:
        keys = {"dropout_rng": key, "gumbel_rng": key}
        outputs = model(sound, mask_time_indices=masked, params=params, train=True, **keys)
        return outputs.projected_states, outputs.projected_quantized_states

    inputs = noise(2, 100), noise(2, 9) > 0
    return Model(forward, lambda: model.init_weights(key, (1, 100)), inputs, table)
