import jax
import pytest
from flax import nnx

import optax_mup as mup
from tests.spec.reading import ATTENTION, DENSE, HEAD, NORM, read, stacked, under, without_biases


class Block(nnx.Module):
    def __init__(self, rngs, biased):
        self.norm = nnx.LayerNorm(16, use_bias=biased, rngs=rngs)
        self.mix = nnx.MultiHeadAttention(2, 16, use_bias=biased, decode=False, rngs=rngs)
        self.first = nnx.Linear(16, 64, use_bias=biased, rngs=rngs)


BLOCK = under("norm", NORM) | under("mix", ATTENTION) | under("first", DENSE)


class Transformer(nnx.Module):
    def __init__(self, scanned, biased):
        rngs = nnx.Rngs(0)
        self.tokens = nnx.Embed(50, 16, rngs=rngs)
        self.positions = nnx.Embed(12, 16, rngs=rngs)
        if scanned:
            keys = jax.random.split(rngs(), 3)
            self.body = nnx.vmap(lambda key: Block(nnx.Rngs(key), biased))(keys)
        else:
            self.body = Block(rngs, biased)
        self.last = nnx.Linear(16, 50, use_bias=biased, rngs=rngs)


@pytest.mark.parametrize("biased", [True, False])
@pytest.mark.parametrize("scanned", [True, False])
def test_a_transformer_reads_the_same_as_a_module_and_as_its_state(scanned, biased):
    model = nnx.eval_shape(lambda: Transformer(scanned, biased))
    expected = {"tokens/embedding": "embedding io", "positions/embedding": "embedding io"}
    expected |= under("body", stacked(BLOCK) if scanned else BLOCK) | under("last", HEAD)
    expected = expected if biased else without_biases(expected)
    state = nnx.state(model, nnx.Param)
    for given in (model, state, nnx.to_pure_dict(state)):
        assert read(given) == expected
    # Names alone give these readings, so only the reasons show that layer types were read.
    layout = mup.Layout(model=model)
    assert read(state, layout) == expected
    typed, named = (mup.resolve(state, layout=given) for given in (layout, None))
    for path, kind in (("body/first/kernel", "Linear"), ("body/mix/out/kernel", "LinearGeneral")):
        assert typed[path].reason.split(";")[0] == f"kernel of a {kind}"
        assert kind not in named[path].reason


class Unnamed(nnx.Module):
    def __init__(self):
        given = {"use_bias": False, "rngs": nnx.Rngs(0)}
        self.a = nnx.Conv(3, 8, (3,), **given)
        self.b = nnx.Conv(8, 8, (4,), feature_group_count=8, **given)
        self.c = nnx.ConvTranspose(8, 6, (2, 2), transpose_kernel=True, **given)
        self.d = nnx.LinearGeneral((3, 5), 16, axis=(-2, -1), **given)
        self.e = nnx.Conv(8, 12, (3, 3), feature_group_count=2, **given)
        self.statistics = nnx.BatchNorm(8, **given)


def test_module_types_settle_what_names_cannot():
    model = nnx.eval_shape(Unnamed)
    with pytest.raises(ValueError, match=r"(?s)Cannot tell.*Layout\(model="):
        read(nnx.state(model, nnx.Param))
    assert read(nnx.state(model, nnx.Param), mup.Layout(model=model)) == {
        "a/kernel": "hidden iio",
        "b/kernel": "gain iio",
        "c/kernel": "hidden iioi",
        "d/kernel": "hidden iio",
        "e/kernel": "hidden iiio/2",
        "statistics/scale": "gain o",
    }


def test_lora_factors_are_hidden_matrices():
    model = nnx.eval_shape(lambda: nnx.LoRALinear(16, 32, lora_rank=4, rngs=nnx.Rngs(0)))
    assert read(model) == DENSE | {"lora/lora_a": "hidden io", "lora/lora_b": "hidden io"}
