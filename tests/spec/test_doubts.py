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
from optax_mup._lab.config import Config
from optax_mup._lab.train import learner, rules
from tests.spec import test_equinox, test_haiku, test_linen, test_nnx
from tests.spec.reading import specs

KEY = jax.random.key(0)
LM = {"embed/embedding": (100, 32), "norm/scale": (32,), "lm_head/kernel": (32, 100)}


def tree(shapes):
    return {path: jax.ShapeDtypeStruct(shape, np.float32) for path, shape in shapes.items()}


def dense(name, *shape):
    return {f"{name}/kernel": shape, f"{name}/bias": shape[-1:]}


def doubts(params, layout=None):
    return {p: spec.doubt for p, spec in mup.resolve(params, layout=layout).items() if spec.doubt}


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

# What is doubted of the first tree, and the rest of the model.
DOUBTFUL = {
    "fused MLP": ("one fused matrix", {"mlp/wi/kernel": (32, 2, 64)}, LM),
    "fused MLP, scanned as in MaxText": (
        "one fused matrix",
        {"layers/mlp/wi/kernel": (32, 3, 2, 64)},
        LM | {"layers/mlp/wo/kernel": (64, 3, 32), "layers/norm/scale": (32, 3)},
    ),
    "fused experts": ("one fused matrix", {"experts/wi/kernel": (4, 32, 2, 64)}, LM),
    "fused MLP with a bias": (
        "Kept whole",
        {"mlp/wi/kernel": (32, 2, 64)},
        LM | {"mlp/wi/bias": (2, 64)},
    ),
    "fused MLP, flat": (
        "Kept whole",
        {"mlp/fc1/kernel": (32, 128)},
        LM | {"mlp/fc2/kernel": (64, 32)},
    ),
    "QKV": ("interleave", {"attn/query_key_value/kernel": (32, 96)}, LM),
    "latent projection": ("differ in size", {"attn/kv_a_proj_with_mqa/kernel": (32, 576)}, LM),
    "gate and up": ("interleave", {"mlp/gate_up_proj/kernel": (32, 128)}, LM),
    "Haliax": ("shape alone", {"embed/weight/0": (100, 32), "c_fc/weight/0": (128, 32)}, {}),
    "Haliax vectors": ("may be a gain", {"ln/weight/0": (32,)}, {}),
    "Keras": ("shape alone", {"0": (100, 32), "1": (32, 32)}, {}),
    "PyTorch without biases": ("(out, in)", TORCH, {"embed/weight": (100, 32)}),
    "PyTorch's convolution": ("(out, in)", {"conv/weight": (8, 4, 3, 3)}, {}),
    "GPT-2": ("(out, in)", {"attn/c_proj/kernel": (32, 32)}, GPT2 | {"attn/c_proj/bias": (32,)}),
    "a turned head": ("suggests (out, in)", {"lm_head/kernel": (100, 32)}, LM),
    "turned experts": ("suggests (out, in)", {"experts/up_proj/kernel": (4, 16, 32)}, LM),
    "bare experts": ("(out, in)", {"experts/w1": (4, 16, 32), "experts/w2": (4, 32, 16)}, LM),
    "pre_logits": ("a later layer", {"pre_logits/kernel": (256, 256)}, dense("head", 256, 10)),
    "a square layer before a tied head": ("a later", {"mlm_head/kernel": (32, 32)}, ROBERTA),
    "RoBERTa": (
        "output layer",
        {"classifier/out_proj/kernel": (32, 2)},
        ROBERTA | dense("classifier/dense", 32, 32),
    ),
    "ResNet": ("output layer", {"Dense_0/kernel": (32, 10)}, RESNET),
    "a last convolution": ("output layer", {"Conv_9/kernel": (3, 3, 32, 3)}, RESNET),
    "PPO": (
        "output layer",
        {"Dense_2/kernel": (64, 4), "Dense_5/kernel": (64, 1)},
        ppo(*(f"Dense_{i}" for i in range(6))),
    ),
    "PPO with one named head": (
        "output layer",
        {"value/kernel": (64, 1)},
        ppo("fc1", "fc2", "policy_head", "fc3", "fc4", "value"),
    ),
    "Mamba": (
        "set on purpose",
        {"mixer/A_log": (64, 16), "mixer/dt_proj/bias": (64,)},
        LM | {"mixer/dt_proj/kernel": (2, 64)},
    ),
    "temperatures": (
        "set on purpose",
        {"logit_bias": (), "logit_scale": (1,), "t": (), "attn/sinks": (4,), "log_std": (6,)},
        LM,
    ),
    "adaLN": (
        "shaped like a matrix",
        {"adaLN_modulation/w": (32, 192), "scale_shift_table": (6, 32)},
        LM | {"adaLN_modulation/b": (192,)},
    ),
    "adaLN without a bias": ("shaped like a matrix", {"adaLN_modulation/w": (32, 192)}, LM),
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


def test_the_missing_head_shares_the_one_warning():
    (warning,) = at_init(tree(ROBERTA | {"pooler/t": ()}))
    assert "seems to have no head" in warning
    assert "'pooler/t'" in warning


def test_a_big_models_warning_is_short_and_shows_each_kind_of_leaf():
    layers = {f"h/{i}/{path}": shape for i in range(100) for path, shape in TORCH.items()}
    (warning,) = at_init(tree(layers))
    assert all(path in warning for path in TORCH)
    assert "and 396 more" in warning
    assert len(warning) < 800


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
    assert not at_init(PLAIN[name]())


@pytest.mark.parametrize("scan_layers", [False, True])
@pytest.mark.parametrize("more", [{}, {"width": 256}, {"experts": 4}, {"split_heads": True}])
def test_the_trainers_models_are_silent(scan_layers, more):
    config = Config(layers=2, scan_layers=scan_layers, **more)
    assert not at_init(learner.blank_model(config, 256)[1], rules.layout(config))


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


def test_an_nnx_module_is_read_by_name_and_warns_where_its_types_disagree():
    model = nnx.eval_shape(Grouped)
    assert specs(model) == specs(nnx.state(model, nnx.Param))
    found = doubts(model)
    assert found.keys() == {"conv/kernel", "wi/kernel"}
    assert all("mup.Layout(model=model)" in doubt for doubt in found.values())
    assert not doubts(model, mup.Layout(model=model))


def test_none_for_a_path_that_does_not_exist_is_refused():
    assert not at_init(tree(LM), {"norm": None, "*/kernel": None, "role:bias": {}})
    for blank in (None, {}):
        with pytest.raises(ValueError, match="'typo' matches no parameter"):
            mup.resolve(tree(LM), layout={"typo": blank, "norm": None})


def drawn(shapes, **values):
    rng = np.random.default_rng(0)
    params = {p: rng.standard_normal(s, np.float32) / s[0] ** 0.5 for p, s in shapes.items()}
    return params | {path: change(params[path]) for path, change in values.items()}


DIT = {"pos_embed": (16, 16), "query": (16, 16), "key": (16, 16), "w": (16, 16), "head": (16, 4)}
SINES = np.sin(np.arange(16)[:, None] / 1e4 ** (np.arange(16) / 16), dtype=np.float32)


@pytest.mark.parametrize(
    ("path", "change", "why", "rule"),
    [
        ("w", np.ones_like, "set on purpose", mup.Rule(radius="initial")),
        ("query", lambda x: x / 4, "smaller than its key", mup.Rule(scale=0.25)),
    ],
)
def test_initialize_names_what_it_erases(path, change, why, rule):
    params = drawn(DIT, **{path: change})
    (warning,) = said(mup.initialize, KEY, params)
    assert f"- {path!r}: Redrawn" in warning
    assert why in warning
    assert warning.count("\n- ") == 1
    assert not said(jax.eval_shape, lambda: mup.initialize(KEY, params, layout={path: rule}))
    assert not said(mup.initialize, KEY, params, layout={path: rule})


def test_initialize_is_silent_on_draws_placeholders_and_traced_values():
    assert not said(mup.initialize, KEY, drawn(DIT))
    assert not said(mup.initialize, KEY, jax.tree.map(np.zeros_like, drawn(DIT)))
    params = drawn(DIT, w=np.ones_like)
    assert not said(jax.eval_shape, lambda: mup.initialize(KEY, params))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_initialize_keeps_zeros_and_a_sine_table_on_a_mesh(wrap):
    mesh = jax.make_mesh((8,), ("x",), (jax.sharding.AxisType.Explicit,))
    params = drawn(DIT, pos_embed=lambda _: SINES, w=np.zeros_like)
    params = jax.device_put(params, jax.NamedSharding(mesh, jax.P("x")))
    assert not said(mup.initialize, KEY, params)
    with jax.set_mesh(mesh):
        new = wrap(mup.initialize)(KEY, params)
    kept = {path for path, x in new.items() if np.array_equal(x, params[path])}
    assert kept == {"pos_embed", "w"}
