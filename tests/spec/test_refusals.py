"""One error names every leaf that cannot be read, with rules that work when pasted."""

import jax
import numpy as np
import pytest
from flax import nnx

import optax_mup as mup
from tests.spec import test_nnx
from tests.spec.reading import read
from tests.spec.test_doubts import LM, doubts, tree


def refused(params, layout=None):
    """The message, and the rules that it gives."""
    with pytest.raises(ValueError, match=r"^Cannot tell.*mup.infer_layout") as error:
        mup.describe(params, layout=layout)
    text = str(error.value)
    return text, eval(text[text.rindex("layout=") + len("layout=") :])


# The stream's width is 32. There are 4 heads of size 8, 2 of them for keys, and 6 experts.
UNCLEAR = {
    "attn/q_einsum/w": ((4, 32, 8), "oio"),
    "attn/kv_einsum/w": ((2, 2, 32, 8), "soio"),
    "attn/qkv_einsum/w": ((3, 4, 32, 8), "soio"),
    "attn/attn_vec_einsum/w": ((4, 8, 32), "iio"),
    "mlp/gating_einsum": ((2, 32, 64), "sio"),
    "mlp2/gating_einsum/w": ((2, 64, 32), "soi"),
    "moe/gate_proj": ((6, 32, 16), "sio"),
    "moe/up_proj": ((6, 16, 32), "soi"),
    "moe/down_proj": ((6, 32, 16), "soi"),
    "moe/w1": ((6, 16, 32), "soi"),
    "moe/w2": ((6, 16, 32), "sio"),
    "ffn/w1": ((6, 32, 16), "sio"),
    "ffn/w2": ((6, 32, 16), "sio"),
    "ffn/w3": ((6, 16, 32), "sio"),
    "mixer/qkv/kernel": ((32, 4, 3, 8), "ioso"),
    "attn/o_proj/weight/0": ((32, 4, 8), "oii"),
}


def test_gemmas_einsums_and_experts_in_either_orientation_get_the_right_rules():
    layer = {path: shape for path, (shape, _) in UNCLEAR.items()} | {"norm/scale": (32,)}
    params = tree(LM | {f"layer_{i}/{p}": shape for i in range(12) for p, shape in layer.items()})
    text, layout = refused(params)
    assert f"{12 * len(UNCLEAR)} parameters" in text
    assert "the stream's width of 32" in text
    assert "guess" not in text
    assert len(layout) == len(UNCLEAR)
    found = read(params, layout)
    for path, (_, axes) in UNCLEAR.items():
        assert found[f"layer_11/{path}"] == f"hidden {axes}", path
    assert not doubts(params, layout)


@pytest.mark.parametrize(
    "shapes", [LM | {"mystery": (3, 32, 16)}, {"moe/up": (6, 16, 32)}, LM | {"moe/up": (6, 32, 32)}]
)
def test_a_guess_is_called_one(shapes):
    text, layout = refused(tree(shapes))
    assert "only a guess" in text
    mup.resolve(tree(shapes), layout=layout)


def test_every_kind_of_trouble_is_in_the_one_error():
    shapes = {"attn/qkv/kernel": (32, 96 + 16), "attn/out/kernel": (48, 32), "table/bias": (3, 32)}
    shapes |= {"mix": (3, 32, 32), "inner/mix": (32,), "moe/gate_up": (6, 32, 64)}
    params = tree(LM | shapes) | {"index": jax.ShapeDtypeStruct((4,), np.int32)}
    text, layout = refused(params)
    assert all(repr(path) in text for path in [*shapes, "index"] if "out" not in path), text
    found = mup.resolve(params, layout=layout)
    assert found["attn/qkv/kernel"].out_sizes == (48, 32, 32)
    assert found["moe/gate_up"].out_sizes == (32, 32)
    assert (found["inner/mix"].role, found["index"].frozen) == ("bias", True)


def test_the_rules_add_to_those_already_given():
    params, given = tree({"a": (3, 8, 8), "z": (3, 8, 8)}), {"a": mup.Rule(frozen=True)}
    text, layout = refused(params, given)
    assert "add these to your rules" in text
    mup.resolve(params, layout=given | layout)


def test_an_nnx_modules_types_give_the_rules():
    model = nnx.eval_shape(test_nnx.Unnamed)
    text, layout = refused(model)
    assert "its layer's type" in text
    assert read(model, layout) == read(model, mup.Layout(model=model))
