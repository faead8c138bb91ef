import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import optax_mup as mup
from tests.spec.reading import ATTENTION, DENSE, HEAD, NORM, read, stacked, under, without_biases

TOKENS = jnp.zeros((1, 5), int)


def shapes(model, x=TOKENS):
    return {"params": jax.eval_shape(model.init, jax.random.key(0), x)["params"]}


def compact(body):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return body(self, x)

    return Model()


class Block(nn.Module):
    biased: bool = True

    @nn.compact
    def __call__(self, x, _=None):
        bias = {"use_bias": self.biased}
        x = x + nn.MultiHeadDotProductAttention(2, **bias)(nn.LayerNorm(**bias)(x))
        wide = nn.Dense(4 * x.shape[-1], **bias)(x)
        return x + nn.Dense(x.shape[-1], **bias)(nn.gelu(wide)), None


BLOCK = (
    under("MultiHeadDotProductAttention_0", ATTENTION)
    | under("LayerNorm_0", NORM)
    | under("Dense_0", DENSE)
    | under("Dense_1", DENSE)
)


class Transformer(nn.Module):
    width: int = 16
    vocabulary: int = 50
    layers: int = 3
    scan_axis: int | None = None
    biased: bool = True
    tied: bool = False

    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(self.vocabulary, self.width)
        x = embed(tokens) + self.param("pos_embedding", nn.zeros, (1, 5, self.width))
        if self.scan_axis is None:
            x, _ = Block(self.biased, name="body")(x)
        else:
            lifted = {"variable_axes": {"params": self.scan_axis}, "split_rngs": {"params": True}}
            x, _ = nn.scan(Block, length=self.layers, **lifted)(self.biased, name="body")(x, None)
        return embed.attend(x) if self.tied else nn.Dense(self.vocabulary, use_bias=self.biased)(x)


TABLES = {"Embed_0/embedding": "embedding io", "pos_embedding": "embedding iio"}


@pytest.mark.parametrize("biased", [True, False])
@pytest.mark.parametrize(
    ("axis", "layers"), [(None, 1), (0, 3), (1, 3), (0, 1), (0, 2), (1, 2), (0, 16), (0, 8)]
)
def test_a_transformer_with_separate_or_scanned_layers(axis, layers, biased):
    block = BLOCK if axis is None else stacked(BLOCK, axis)
    expected = TABLES | under("body", block) | under("Dense_0", HEAD)
    found = read(shapes(Transformer(scan_axis=axis, layers=layers, biased=biased)))
    assert found == (expected if biased else without_biases(expected))


def test_a_tied_head_draws_a_warning_that_a_rule_ends():
    params = shapes(Transformer(tied=True))
    assert read(params) == TABLES | under("body", BLOCK)
    with pytest.warns(UserWarning, match="seems to have no head.*1 / width"):
        jax.eval_shape(mup.muon(0.1).init, params)
    assert "Warning" not in mup.describe(params, layout={"embedding": mup.Rule("embedding")})


@pytest.mark.parametrize("how", [{}, {"biased": False}, {"biased": False, "scan_axis": 0}], ids=str)
def test_a_vocabulary_as_large_as_the_width_needs_another_width(how):
    params, wider = (shapes(Transformer(width, vocabulary=16, **how)) for width in (16, 32))
    with pytest.raises(ValueError, match=r"'params/Dense_0/kernel': mup.Rule\(role='head'"):
        read(params)
    assert read(params, mup.Layout(other_width=wider)) == read(shapes(Transformer(**how)))


def mlp(width):
    layers = [nn.Dense(width), nn.relu, nn.Dense(width), nn.relu, nn.Dense(10)]
    return shapes(nn.Sequential(layers), jnp.zeros((1, 7)))


def test_another_width_shows_a_classifiers_head():
    found = read(mlp(16), mup.Layout(other_width=mlp(32)))
    assert found == under("layers_0", DENSE) | under("layers_2", DENSE) | under("layers_4", HEAD)


def test_a_model_with_no_head_in_sight_is_told_so():
    assert "no head" in mup.describe(mlp(16))


@pytest.mark.parametrize("biased", [True, False])
def test_convolutions(biased):
    def body(_, x):
        x = nn.Conv(8, (3, 3), use_bias=biased)(x)
        x = nn.Conv(8, (3, 3), feature_group_count=8, use_bias=biased, name="depthwise")(x)
        x = nn.ConvTranspose(6, (2, 2), use_bias=biased)(nn.BatchNorm(False, use_bias=biased)(x))
        return nn.Conv(4, (3,), use_bias=biased)(x[:, 0])

    kernels = {"Conv_0": "hidden iiio", "depthwise": "gain iiio"}
    kernels |= {"ConvTranspose_0": "hidden iiio", "Conv_1": "hidden iio"}
    expected = under("BatchNorm_0", NORM)
    for name, reading in kernels.items():
        expected |= under(name, {"kernel": reading, "bias": "bias o"})
    found = read(shapes(compact(body), jnp.zeros((1, 6, 6, 3))))
    assert found == (expected if biased else without_biases(expected))


def test_a_transposed_kernel_is_told_by_its_bias():
    model = compact(lambda _, x: nn.ConvTranspose(6, (2, 2), transpose_kernel=True)(x))
    assert read(shapes(model, jnp.zeros((1, 6, 6, 3))))["ConvTranspose_0/kernel"] == "hidden iioi"


def test_one_channel_per_group_is_read_or_refused():
    grey = compact(lambda _, x: nn.Conv(64, (3, 3))(nn.Conv(32, (3, 3))(x)))
    assert read(shapes(grey, jnp.zeros((1, 6, 6, 1))))["Conv_0/kernel"] == "hidden iiio"

    mixer = compact(lambda _, x: nn.Conv(256, (4,), feature_group_count=256)(nn.Dense(256)(x)))
    params = shapes(mixer, jnp.zeros((1, 6, 8)))
    with pytest.raises(ValueError, match=r"(?s)\(4, 1, 256\).*may be depthwise.*Rule\(role='gain'"):
        read(params)
    rule = mup.Rule("gain", in_axes=(0, 1), out_axes=2)
    assert read(params, {"Conv_0/kernel": rule})["Conv_0/kernel"] == "gain iio"


@pytest.mark.parametrize("biased", [True, False])
def test_experts_inside_scanned_layers(biased):
    lifted = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}

    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            experts = nn.vmap(nn.Dense, in_axes=None, axis_size=4, **lifted)
            gates = nn.Dense(4, use_bias=False, name="router")(nn.RMSNorm()(x))
            return jnp.einsum("be,ebd->bd", gates, experts(16, biased, name="experts")(x)), None

    model = compact(lambda _, x: nn.scan(Layer, length=3, **lifted)()(x, None))
    layer = {"RMSNorm_0/scale": "gain o", "router/kernel": "hidden io"}
    expected = under("ScanLayer_0", stacked(layer | under("experts", stacked(DENSE))))
    found = read(shapes(model, jnp.zeros((1, 16))))
    assert found == (expected if biased else without_biases(expected))


def test_a_bare_kernel_of_rank_three_is_refused_with_its_rule():
    model = compact(lambda _, x: nn.DenseGeneral((3, 5), use_bias=False)(x))
    with pytest.raises(ValueError, match=r"(?s)Cannot tell.*\(16, 3, 5\).*layout=\{'params/DenseG"):
        read(shapes(model, jnp.zeros((1, 16))))


def test_fused_projections_are_split_by_name_or_refused():
    def body(_, x, qkv=48):
        nn.Dense(qkv, name="qkv")(x)
        nn.DenseGeneral((3, 2, 8), name="in_qkv")(x)
        return nn.Dense(48, name="gate_up")(x)

    found = without_biases(read(shapes(compact(body), jnp.zeros((1, 16)))))
    assert list(found.values()) == ["hidden io/2", "hidden iooo/3", "hidden io/3"]
    with pytest.raises(ValueError, match=r"3 pieces.*split_out"):
        read(shapes(compact(lambda m, x: body(m, x, qkv=24)), jnp.zeros((1, 16))))


def test_partitioned_boxes_read_as_bare_arrays():
    init = nn.with_partitioning(nn.initializers.normal(), (None, "model"))
    assert read(shapes(nn.Dense(4, kernel_init=init), jnp.zeros((1, 8)))) == DENSE
