"""One transformer block from each framework's own layers."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optax_mup as mup
from optax_mup._spec.trace.factors import BASE_BRANCHES, BASE_HEAD_SIZE
from tests.spec.trace.reading import TOKENS, D, F, H, K, V, short, specs

KEY, QUERY = jax.random.key(0), (BASE_HEAD_SIZE / K) ** 0.5
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def assert_read(found, expected):
    """`expected` maps the end of each path to its reading, or to that and its scale."""
    assert len(found) == len(expected), list(found)
    for end, wanted in expected.items():
        (spec,) = (spec for path, spec in found.items() if path.endswith(end))
        reading, scale = wanted if isinstance(wanted, tuple) else (wanted, 1)
        assert (short(spec), spec.scale) == (reading, pytest.approx(scale, 1e-5)), end


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        attention = nn.MultiHeadAttention(H, dropout_rate=0.1, deterministic=False, use_bias=False)
        x += attention(nn.LayerNorm(use_bias=False)(x))
        init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
        return x + nn.Dropout(0.1, deterministic=False)(nn.Dense(D, kernel_init=init)(x)), None


class Linen(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        how = {"split_rngs": {"params": True, "dropout": True}, "variable_axes": {"params": 0}}
        blocks = nn.scan(
            nn.remat(LinenBlock), length=5, metadata_params={nn.PARTITION_NAME: None}, **how
        )
        embed = nn.Embed(V, D)
        return embed.attend(nn.RMSNorm()(blocks()(embed(tokens), None)[0]))


def test_linen_with_scan_remat_dropout_and_boxes():
    def forward(params, tokens, key):
        return Linen().apply(params, tokens, rngs={"dropout": key})

    found = specs(forward, jax.eval_shape(Linen().init, KEY, TOKENS), TOKENS, KEY)
    branch = BASE_BRANCHES / 10
    assert_read(
        found,
        {
            "embedding": "embedding 0>1",
            "LayerNorm_0/scale": "gain >1|0",
            "query/kernel": ("hidden 1>23|0", QUERY),
            "key/kernel": "hidden 1>23|0",
            "value/kernel": "hidden 1>23|0",
            "out/kernel": ("hidden 12>3|0", branch),
            "Dense_0/kernel": ("hidden 1>2|0", branch),
            "Dense_0/bias": ("bias >1|0", branch),
            "RMSNorm_0/scale": ("gain >0", 8 / D),
        },
    )


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(V, D, rngs=rngs)
        self.conv = nnx.Conv(D, D, 3, feature_group_count=D, use_bias=False, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(D, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.experts = nnx.vmap(lambda r: nnx.Linear(D, F, rngs=r))(nnx.Rngs(jax.random.split(KEY)))
        self.last = nnx.Linear(F, V, use_bias=False, rngs=rngs)

    def __call__(self, tokens):
        x = self.dropout(self.norm(self.conv(self.embed(tokens))))
        each = nnx.vmap(lambda layer, x: layer(x))(self.experts, jnp.stack([x, -x]))
        return self.last(nnx.relu(each).sum(0))


def test_an_nnx_module_with_state_trains_and_is_left_as_it_was():
    model, tokens = Nnx(nnx.Rngs(0)), jnp.ones(TOKENS.shape, int)
    expected = {
        "embedding": "embedding 0>1",
        "conv/kernel": "gain 01>2",
        "norm/scale": "gain >0",
        "norm/bias": "bias >0",
        "experts/kernel": "hidden 1>2|0",
        "experts/bias": "bias >1|0",
        "last/kernel": ("head 0>1", 8),
    }
    assert_read(specs(Nnx.__call__, model, tokens), expected)
    assert_read(specs(Nnx.__call__, nnx.eval_shape(lambda: Nnx(nnx.Rngs(0))), tokens), expected)
    assert not np.any(model.norm.mean[...])

    layout = mup.infer_layout(Nnx.__call__, model, tokens)
    model = mup.initialize(KEY, model, layout=layout)
    optimizer = nnx.Optimizer(model, mup.sso(0.05, layout=layout), wrt=nnx.Param)
    nnx.jit(lambda m, o: o.update(m, nnx.grad(lambda m: m(tokens).var())(m)))(model, optimizer)
    assert mup.norm_report(model, optimizer, layout=layout).worst == pytest.approx(1, abs=0.01)


class Equinox(eqx.Module):
    layers: dict

    def __call__(self, tokens):
        each = {name: jax.vmap(layer) for name, layer in self.layers.items()}
        x = each["norm"](each["embed"](tokens))
        x += self.layers["mix"](x, x, x)
        return each["mlp"](x + self.layers["conv"](x.T).T)


def test_equinox_with_functions_among_its_leaves():
    layers = {
        "embed": eqx.nn.Embedding(V, D, key=KEY),
        "norm": eqx.nn.LayerNorm(D),
        "mix": eqx.nn.MultiheadAttention(H, D, key=KEY),
        "conv": eqx.nn.ConvTranspose1d(D, D, 3, padding=1, groups=2, key=KEY),
        "mlp": eqx.nn.MLP(D, V, D, 1, use_bias=False, use_final_bias=False, key=KEY),
    }
    branch = BASE_BRANCHES / 2
    assert_read(
        specs(lambda model, tokens: jax.vmap(model)(tokens), Equinox(layers), TOKENS),
        {
            "embed/weight": "embedding 0>1",
            "norm/weight": "gain >0",
            "norm/bias": "bias >0",
            "query_proj/weight": ("hidden 1>0", QUERY),
            "key_proj/weight": "hidden 1>0",
            "value_proj/weight": "hidden 1>0",
            "output_proj/weight": ("hidden 1>0", branch),
            "conv/weight": ("hidden 12>0 12+12", branch),
            "conv/bias": ("bias >01", branch),
            "0/weight": "hidden 1>0",
            "1/weight": ("head 1>0", 8),
        },
    )


def test_haiku_with_a_layer_stack():
    def block(x):
        x = hk.LayerNorm(-1, True, True)(x)
        init = hk.initializers.VarianceScaling()
        return x + hk.dropout(
            KEY, 0.5, hk.MultiHeadAttention(H, K, w_init=init, with_bias=False)(x, x, x)
        )

    @hk.without_apply_rng
    @hk.transform
    def model(tokens):
        return hk.Linear(V, name="top")(hk.layer_stack(4)(block)(hk.Embed(V, D)(tokens)))

    def loss(params, tokens):
        logits = model.apply(params, tokens)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens).mean()

    assert_read(
        specs(loss, jax.eval_shape(model.init, KEY, TOKENS), TOKENS),
        {
            "embeddings": "embedding 0>1",
            "scale": "gain >1|0",
            "offset": "bias >1|0",
            "query/w": ("hidden 1>2|0", QUERY),
            "key/w": "hidden 1>2|0",
            "value/w": "hidden 1>2|0",
            "linear/w": ("hidden 1>2|0", BASE_BRANCHES / 4),
            "top/w": ("head 0>1", 8),
            "top/b": "bias >0 free",
        },
    )


def test_an_lstm_reads_the_same_with_its_gates_joined():
    def read(cell):
        model, x = nn.Sequential([nn.RNN(cell(F)), nn.Dense(V)]), jnp.ones((2, 3, D))
        found = specs(model.apply, jax.eval_shape(model.init, KEY, x), x)
        return {path: short(spec) for path, spec in found.items()}

    found = read(nn.OptimizedLSTMCell)
    assert found == read(nn.LSTMCell)
    assert found["params/layers_0/cell/hf/bias"] == "bias >0 free"


def test_linens_running_statistics_are_not_trained():
    model = nn.Sequential([nn.Embed(V, D), nn.BatchNorm(use_running_average=True), nn.Dense(V)])
    found = specs(model.apply, jax.eval_shape(model.init, KEY, TOKENS), TOKENS)
    assert [path for path, spec in found.items() if spec.frozen] == [
        "batch_stats/layers_1/mean",
        "batch_stats/layers_1/var",
    ]
    assert short(found["params/layers_1/scale"]) == "gain >0"
