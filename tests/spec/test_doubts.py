"""Real models' trees, read by names alone: a doubtful guess warns, and a plain one does not."""

import warnings

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import optax_mup as mup
from tests.spec import test_equinox, test_haiku, test_linen, test_nnx
from tests.spec.reading import specs

KEY = jax.random.key(0)
LM = {"embed/embedding": (100, 32), "norm/scale": (32,), "lm_head/kernel": (32, 100)}


def tree(shapes):
    return {path: jax.ShapeDtypeStruct(shape, np.float32) for path, shape in shapes.items()}


def dense(name, *shape):
    return {f"{name}/kernel": shape, f"{name}/bias": shape[-1:]}


def doubts(params, layout=None):
    found = mup.resolve(params, layout=layout)
    return {path: spec.reason for path, spec in found.items() if spec.reading.doubt}


def said(function, *args, **kwargs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*args, **kwargs)
    return [str(warning.message) for warning in caught if warning.category is UserWarning]


def at_init(params, layout=None):
    return said(jax.eval_shape, mup.adamw(0.1, layout=layout).init, params)


def ppo(*names):
    sizes = [(8, 64), (64, 64), (64, 4), (8, 64), (64, 64), (64, 1)]
    return {p: s for n, size in zip(names, sizes, strict=True) for p, s in dense(n, *size).items()}


RESNET = {"conv_init/kernel": (7, 7, 3, 16), "bn_init/scale": (16,)}
RESNET |= {"Block_0/Conv_0/kernel": (3, 3, 16, 32), "Block_0/BatchNorm_0/scale": (32,)}
ROBERTA = {"embeddings/word_embeddings/embedding": (100, 32), "embeddings/LayerNorm/scale": (32,)}
ROBERTA |= dense("layer/0/intermediate/dense", 32, 128) | dense("layer/0/output/dense", 128, 32)
TORCH = {"mlp/up_proj/weight": (128, 32), "mlp/down_proj/weight": (32, 128)}
TORCH |= {"lm_head/weight": (100, 32), "attn/q_proj/weight": (32, 32)}
GPT2 = {"attn/c_fc/kernel": (128, 32), "attn/c_fc/bias": (128,)}
GPT2 |= {"mlp/c_proj/kernel": (32, 128), "mlp/c_proj/bias": (32,)}

# What is doubted of the first tree, and the rest of the model.
DOUBTFUL = {
    "fused MLP": ("may be one matrix", {"mlp/wi/kernel": (32, 2, 64)}, LM),
    "fused MLP, scanned as in MaxText": (
        "may be one matrix",
        {"layers/mlp/wi/kernel": (32, 3, 2, 64)},
        LM | {"layers/mlp/wo/kernel": (64, 3, 32), "layers/norm/scale": (32, 3)},
    ),
    "fused experts": ("makes its input", {"experts/wi/kernel": (4, 32, 2, 64)}, LM),
    "fused MLP with a bias": (
        "several fused",
        {"mlp/wi/kernel": (32, 2, 64)},
        LM | {"mlp/wi/bias": (2, 64)},
    ),
    "fused MLP, flat": ("no layer", {"mlp/fc1/kernel": (32, 128), "mlp/fc2/kernel": (64, 32)}, LM),
    "QKV": ("interleave", {"attn/query_key_value/kernel": (32, 96)}, LM),
    "latent projection": ("differ in size", {"attn/kv_a_proj_with_mqa/kernel": (32, 576)}, LM),
    "gate and up": ("interleave", {"mlp/gate_up_proj/kernel": (32, 128)}, LM),
    "Haliax": ("from its shape", {"embed/weight/0": (100, 32), "c_fc/weight/0": (128, 32)}, {}),
    "Haliax vectors": ("from its shape", {"ln/weight/0": (32,)}, {}),
    "Keras": ("from its shape", {"0": (100, 32), "1": (32, 32)}, {}),
    "PyTorch without biases": ("(out, in)", TORCH, {"embed/weight": (100, 32)}),
    "PyTorch's convolution": ("(out, in)", {"conv/weight": (8, 4, 3, 3)}, {}),
    "GPT-2": ("(out, in)", {"attn/c_proj/kernel": (32, 32)}, GPT2 | {"attn/c_proj/bias": (32,)}),
    "a turned head": ("may be (out, in)", {"lm_head/kernel": (100, 32)}, LM),
    "turned experts": ("may be (out, in)", {"experts/up_proj/kernel": (4, 16, 32)}, LM),
    "bare experts": ("(out, in)", {"experts/w1": (4, 16, 32), "experts/w2": (4, 32, 16)}, LM),
    "pre_logits": ("a later layer", {"pre_logits/kernel": (256, 256)}, dense("head", 256, 10)),
    "a square layer before a tied head": ("a later", {"mlm_head/kernel": (32, 32)}, ROBERTA),
    "RoBERTa": (
        "may be a head",
        {"classifier/out_proj/kernel": (32, 2)},
        ROBERTA | dense("classifier/dense", 32, 32) | dense("lm_head", 32, 100),
    ),
    "ResNet": ("may be a head", {"Dense_0/kernel": (32, 10)}, RESNET),
    "PPO": (
        "may be a head",
        {"Dense_2/kernel": (64, 4), "Dense_5/kernel": (64, 1)},
        ppo(*(f"Dense_{i}" for i in range(6))),
    ),
    "PPO with one named head": (
        "may be a head",
        {"value/kernel": (64, 1)},
        ppo("fc1", "fc2", "policy_head", "fc3", "fc4", "value"),
    ),
    "Mamba": ("from its shape", {"mixer/A_log": (64, 16), "attn/sinks": (4,)}, LM),
    "temperatures": ("set on purpose", {"logit_bias": (), "logit_scale": (1,), "t": ()}, LM),
    "adaLN": (
        "shaped like a matrix",
        {"adaLN_modulation/w": (32, 192), "scale_shift_table": (6, 32)},
        LM | {"adaLN_modulation/b": (192,)},
    ),
    "adaLN without a bias": ("may be one matrix", {"adaLN_modulation/w": (32, 192)}, LM),
}


@pytest.mark.parametrize("name", DOUBTFUL)
def test_a_doubtful_guess_draws_one_warning_that_a_rule_ends(name):
    why, doubted, rest = DOUBTFUL[name]
    params = tree(rest | doubted)
    found = doubts(params)
    assert found.keys() == doubted.keys()
    assert all(why in doubt for doubt in found.values()), found
    (warning,) = at_init(params)
    assert all(repr(path) in warning for path in doubted)
    assert "layout=mup.infer_layout(forward, params, batch)" in warning
    assert warning in mup.describe(params)

    layout = {}
    for _ in doubted:
        text = at_init(params, layout)[0]
        layout |= eval(text[text.rindex(", as {") + 5 : text.rindex("}") + 1])
    assert not doubts(params, layout)
    assert specs(params, layout) == specs(params)


def test_the_confirming_rule_spares_a_longer_path_that_it_also_matches():
    params = tree({"head/w": (8, 3), "w": (8, 50)})
    (text,) = at_init(params)
    layout = eval(text[text.rindex(", as {") + 5 : text.rindex("}") + 1])
    assert specs(params, layout) == specs(params)


def test_the_missing_head_shares_the_one_warning():
    (warning,) = at_init(tree(ROBERTA | {"pooler/t": ()}))
    assert "seems to have no head" in warning
    assert "'pooler/t'" in warning


def test_a_big_models_warning_is_short_and_shows_each_kind_of_leaf():
    layers = {f"h/{i}/{path}": shape for i in range(100) for path, shape in TORCH.items()}
    (warning,) = at_init(tree(layers))
    assert all(path in warning for path in TORCH)
    assert "97 more" in warning
    assert len(warning) < 1200


class Cnn(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(16, (3, 3))(nn.Conv(8, (3, 3))(x)).reshape(1, -1)
        return nn.Dense(10, name="head")(nn.Dense(32)(x))


class Vit(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(16, (4, 4), 4, name="embedding")(x).reshape(1, -1, 16)
        x += self.param("cls", nn.zeros, (1, 1, 16)) + self.param("pos_embed", nn.ones, (1, 4, 16))
        return nn.Dense(10, name="head")(test_linen.Block()(x)[0])


def haiku_model(tokens):
    x = hk.layer_stack(3)(test_haiku.block)(hk.Embed(50, 16)(tokens))
    return hk.Linear(50, name="logits")(hk.nets.MLP([64, 16])(x))


def llama():
    layer = {f"self_attn/{n}_proj/kernel": (32, 8 if n in "kv" else 32) for n in "qkvo"}
    layer |= {"mlp/gate_proj/kernel": (32, 64), "mlp/up_proj/kernel": (32, 64)}
    layer |= {"mlp/down_proj/kernel": (64, 32), "input_layernorm/weight": (32,)}
    layer |= {"self_attn/q_proj/lora_a": (32, 4), "self_attn/q_proj/lora_b": (4, 32)}
    return tree(LM | {f"layers/{i}/{p}": shape for i in range(2) for p, shape in layer.items()})


IMAGE = jnp.zeros((1, 8, 8, 3))
PLAIN = {
    "linen": lambda: test_linen.shapes(test_linen.Transformer()),
    "linen, scanned": lambda: test_linen.shapes(test_linen.Transformer(scan_axis=1, biased=False)),
    "linen CNN": lambda: test_linen.shapes(Cnn(), IMAGE),
    "linen ViT": lambda: test_linen.shapes(Vit(), IMAGE),
    "NNX": lambda: nnx.eval_shape(lambda: test_nnx.Transformer(True, False)),
    "Equinox": lambda: eqx.filter(test_equinox.Transformer(False), eqx.is_array),
    "Haiku": lambda: test_haiku.shapes(haiku_model, test_linen.TOKENS),
    "Llama": llama,
    "ResNet": lambda: tree(RESNET | dense("classifier", 32, 10)),
    "PPO": lambda: tree(ppo("fc1", "fc2", "policy_head", "fc3", "fc4", "value_head")),
    "one matrix": lambda: tree({"w": (8, 4)}),
}


@pytest.mark.parametrize("name", PLAIN)
def test_a_well_named_model_is_silent(name):
    # These two have only the first half of an MLP, whose output no layer reads.
    half = {"NNX": "body/first/kernel", "Equinox": "body/c/weight"}.get(name)
    assert not at_init(PLAIN[name](), {half: mup.Rule("hidden")} if half else None)


def test_a_type_settles_the_axes_but_neither_a_cut_nor_the_head():
    def linear(*sizes):
        return eqx.filter_eval_shape(eqx.nn.Linear, *sizes, use_bias=False, key=KEY)

    model = {"up": linear(8, 8), "qkv": linear(8, 24), "last": linear(8, 3)}
    assert doubts(model).keys() == {"qkv/weight", "last/weight"}


def test_a_frozen_or_unbounded_value_is_not_in_doubt():
    layout = {"t": mup.Rule(constrained=False), "A_log": mup.Rule(frozen=True)}
    assert not at_init(tree(LM | {"t": (), "A_log": (64, 16)}), layout)


class Grouped(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.conv = nnx.Conv(8, 8, (3, 3), feature_group_count=2, rngs=rngs)
        self.wi = nnx.LinearGeneral(8, (2, 16), use_bias=False, rngs=rngs)
        self.head = nnx.Linear(16, 5, rngs=rngs)


def test_an_nnx_module_is_read_by_name_as_its_optimizer_sees_it():
    model = nnx.eval_shape(Grouped)
    assert specs(model) == specs(nnx.state(model, nnx.Param))
    assert mup.resolve(model)["conv/kernel"].out_sizes == (8,)
    assert mup.resolve(model, layout=mup.Layout(model=model))["conv/kernel"].out_sizes == (4, 4)


def test_none_for_a_path_that_does_not_exist_is_refused():
    assert not at_init(tree(LM), {"norm": None, "*/kernel": None, "role:bias": {}})
    for blank in (None, {}):
        with pytest.raises(ValueError, match="'typo' matches no parameter"):
            mup.resolve(tree(LM), layout={"typo": blank, "norm": None})
