"""One error names every leaf that cannot be read, with rules that work when pasted."""

import jax
import numpy as np
import optax
import pytest

import optax_mup as mup
from tests.spec.test_doubts import LM, doubts, tree


def refused(params, layout=None):
    """The message, and the rules that it gives."""
    with pytest.raises(ValueError, match=r"(?s)^Cannot tell.*mup.infer_layout") as error:
        mup.describe(params, layout=layout)
    text = str(error.value)
    return text, eval(text[text.rindex("layout=") + len("layout=") :])


def test_one_glob_stands_for_a_parameter_of_every_layer():
    layer = {"moe/gate_proj": (6, 32, 16), "moe/down_proj": (6, 16, 32), "norm/scale": (32,)}
    params = tree(LM | {f"layer_{i}/{p}": shape for i in range(12) for p, shape in layer.items()})
    text, layout = refused(params)
    assert "guesses" in text
    assert set(layout) == {"layer_*/moe/gate_proj", "layer_*/moe/down_proj"}
    assert mup.resolve(params, layout=layout)["layer_11/moe/down_proj"].stack_axes == (0,)
    assert not doubts(params, layout)


def test_every_kind_of_trouble_is_in_the_one_error():
    shapes = {"attn/qkv/kernel": (32, 96 + 16), "attn/out/kernel": (48, 32), "table/bias": (3, 32)}
    shapes |= {"mix": (3, 32, 32), "inner/mix": (32,)}
    text, layout = refused(params := tree(LM | shapes))
    assert all(repr(path) in text for path in shapes if "out" not in path), text
    found = mup.resolve(params, layout=layout)
    assert found["attn/qkv/kernel"].out_sizes == (112,)
    assert (found["mix"].role, found["inner/mix"].role) == ("hidden", "bias")


def test_an_integer_leaf_gets_the_rule_that_freezes_it_alone():
    params = tree({"inner/index": (4,)}) | {"index": jax.ShapeDtypeStruct((4,), np.int32)}
    with pytest.raises(TypeError, match="'index' has dtype int32") as error:
        mup.resolve(params)
    text = str(error.value)
    found = mup.resolve(params, layout=eval(text[text.index("{") : text.rindex("}") + 1]))
    assert {path for path, spec in found.items() if spec.frozen} == {"index"}


def test_a_bias_whose_kernel_is_masked_is_read():
    params = {"up": tree({"bias": (8,)}) | {"kernel": optax.MaskedNode()}}
    assert mup.resolve(params)["up/bias"].role == "bias"


def test_a_leaf_that_is_left_to_another_optimizer_need_not_be_readable():
    whole = tree(LM | {"mystery": (3, 32, 16)})
    assert len(mup.resolve(tree(LM), layout=mup.Layout(model=whole))) == len(LM)


def test_the_rules_add_to_those_already_given():
    params, given = tree({"a": (3, 8, 8), "z": (3, 8, 8)}), {"a": mup.Rule(frozen=True)}
    text, layout = refused(params, given)
    assert "add them to your rules" in text
    mup.resolve(params, layout=given | layout)
