"""The layout as data: specs, plain dicts, roles, JSON, and what resolving costs."""

import dataclasses
import gc
import json
import pickle
import sys
import weakref
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from flax import nnx
from optax.contrib import MuonDimensionNumbers

import optax_mup as mup
from optax_mup._spec.resolve import _by_names
from tests.spec.test_nnx import Unnamed


def blank(**shapes):
    return {path: jax.ShapeDtypeStruct(shape, np.float32) for path, shape in shapes.items()}


PARAMS = {
    "embed": blank(embedding=(50, 8)),
    "positions": blank(embedding=(12, 8)),
    "layers": {"gate_up": blank(kernel=(3, 8, 24)), "norm": blank(scale=(3, 8))},
    "head": blank(kernel=(8, 50)),
}


def fields(params, layout=None):
    return {p: dataclasses.astuple(spec) for p, spec in mup.resolve(params, layout=layout).items()}


def test_a_spec_holds_every_choice():
    specs = mup.resolve(PARAMS, layout={"gate_up/*": {"scale": 3, "radius": "initial"}})
    spec = specs["layers/gate_up/kernel"]
    assert (spec.role, spec.stack_axes, spec.in_axes, spec.out_axes) == ("hidden", (0,), (1,), (2,))
    assert (spec.in_sizes, spec.out_sizes, spec.scale, spec.offset) == ((8,), (12, 12), 3, 0)
    assert (spec.radius, specs["head/kernel"].scale) == ("initial", 8)
    assert spec.reason in mup.describe(PARAMS)
    assert list(mup.resolve(list(blank(a=(2,), b=(2, 2)).values()))) == ["0", "1"]
    with pytest.raises(dataclasses.FrozenInstanceError):
        spec.scale = 1


def test_plain_dicts_are_rules():
    plain = {
        "gate_up/*": {"in_axes": [-1], "out_axes": 1, "split_out": [2, 6]},
        "scale": {"frozen": True},
    }
    rules = {
        "gate_up/*": mup.Rule(in_axes=(-1,), out_axes=1, split_out=(2, 6)),
        "scale": mup.Rule(frozen=True),
    }
    assert mup.Layout(plain) == mup.Layout(rules) != mup.Layout()
    assert mup.resolve(PARAMS, layout=plain)["layers/gate_up/kernel"].in_axes == (2,)


def test_dimension_numbers_named_like_a_rules_fields_are_still_a_tree():
    tree = {"w": MuonDimensionNumbers(1, 0), "norm": {"scale": None}}
    assert mup.resolve(blank(w=(4, 6)) | {"norm": blank(scale=(4,))}, layout=tree)["w"].in_axes == (
        1,
    )


def test_roles_select_what_inference_and_path_rules_settled_and_keep_their_order():
    layout = {
        "embed/*": {"lr_multiplier": 7, "radius": 3},
        "role:embedding": {"lr_multiplier": 2, "radius": 5},
        "positions/*": {"lr_multiplier": 4},
        "head/kernel": {"role": "embedding"},
        "role:bias": {"frozen": True},
    }
    found = {p: (s.lr_multiplier, s.radius) for p, s in mup.resolve(PARAMS, layout=layout).items()}
    assert found.pop("embed/embedding") == found.pop("head/kernel") == (2, 5)
    assert found.pop("positions/embedding") == (4, 5)
    assert set(found.values()) == {(1, None)}
    head = mup.resolve(PARAMS, layout={"role:head": {"role": "hidden"}})["head/kernel"]
    assert (head.role, head.scale) == ("hidden", 1)


def models():
    module = nnx.eval_shape(Unnamed)
    yield nnx.state(module, nnx.Param), mup.Layout({"role:gain": {"scale": 0.1}}, model=module)
    numbers = {"a": MuonDimensionNumbers((0, 1), 2), "b": None}
    params = {"a": blank(w=(2, 3, 4)), "b": blank(w=(4, 4))}
    yield params, mup.Layout(numbers, step_scaling="optax")
    yield params, mup.Layout(lambda _: numbers, model=params)
    yield blank(z=(8, 5), é=(8, 8)), mup.Layout(other_width=blank(z=(16, 5), é=(16, 16)))
    masked = PARAMS | {"embed": {"embedding": optax.MaskedNode()}}
    yield masked, mup.Layout({"embed/*": mup.Rule(scale=np.float32(2))}, model=masked)


def test_json_and_pickle_keep_every_reading():
    for params, layout in models():
        for again in (mup.Layout.from_json(layout.to_json()), pickle.loads(pickle.dumps(layout))):
            assert (again, hash(again)) == (layout, hash(layout))
            _by_names.cache_clear()
            found = fields(params, again)
            _by_names.cache_clear()
            assert found == fields(params, layout)


SAVED = Path(__file__).with_name("layout-format-1.json").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "text",
    [
        SAVED,
        "\ufeff" + SAVED.replace("\n", "\r\n"),
        SAVED.encode("utf-16"),
        SAVED.replace('"format": 1,', ""),
    ],
    ids=["as written", "Notepad", "PowerShell", "no format"],
)
def test_a_saved_file_keeps_opening(text):
    specs = mup.resolve(blank(a=(6, 4), b=(4, 9)), layout=mup.Layout.from_json(text))
    assert (specs["a"].in_axes, specs["a"].out_sizes, specs["a"].step_scaling) == (
        (1,),
        (3, 3),
        "optax",
    )
    assert (specs["b"].role, specs["b"].lr_multiplier) == ("head", 0.5)


def rule(**given):
    return json.dumps({"rules": {"up/*": given}})


def entry(**given):
    fields = {"shape": [4, 6], "role": "hidden", "in_axes": [0], "out_axes": [1]}
    return json.dumps({"table": {"w": fields | given}})


BAD_FILES = {
    rule(sclae=2): r"rule for 'up/\*' has the unknown key 'sclae'. Did you mean 'scale'",
    rule(scale="2"): r"rule for 'up/\*', `scale` must be a single number",
    rule(scale=True): "`scale` must not be true or false",
    rule(scale=float("nan")): "`scale` must be positive",
    rule(frozen="false"): "`frozen` must be true or false",
    rule(in_axes="0"): "`in_axes` must be a whole number",
    rule(out_axes=[0.5]): "`out_axes` must be a whole number",
    rule(split_out=[4, 0]): "`split_out` must be at least 1",
    rule(role=["head"]): "`role` must be one of",
    '{"rules": {"w": "head"}}': "`rules.w` must be an object",
    '{"rules": {"role:embeding": {"scale": 2}}}': "'role:embeding'.*role:embedding",
    '{"rules": {"w": {}, "w": {}}}': "'w' twice",
    '{"rules": []}': "`rules` must be an object",
    '{"rule": {}}': "unknown key 'rule'. Did you mean 'rules'",
    '{"step_scaling": "muP"}': "`step_scaling` must be one of",
    '{"format": 4, "new": 0}': "`format` is 4.*Upgrade",
    '{"table": {"w": {"shape": [2], "role": "gain", "in_axes": []}}}': "`table.w.out_axes`",
    '{"table": {"w": {"shape": [2], "roles": "gain"}}}': "`table.w` has the unknown key 'roles'",
    entry(in_axes=[1]): "`table.w.out_axes` must be axes that are not in",
    entry(in_axes=[0, 0]): "`table.w.out_axes` must be axes that are not in `in",
    entry(in_axes=[]): "`table.w.in_axes` must be at least one",
    '{"model": {"shapes": {}, "typed": {"w": {}}}}': "`model.typed.w.in_axes`",
    SAVED.replace('"pieces": 2', '"pieces": null'): "`model.typed.a.pieces`",
    '{"format": 3, "other_width": {"w": 4}}': "`other_width.w` must be a list of sizes",
    '{"model": {"shapes": {"w": [2, -1]}}}': "`model.shapes.w` must be a list of sizes",
    SAVED.replace('"in_axes": [1]', '"in_axes": [2]'): "`model.typed.a.in_axes`",
    '{"dimension_numbers": {"w": 0}}': "`dimension_numbers.w`",
    # From 3.13 Python points at the comma, and before that at the brace after it.
    '{"rules": {},}': "not valid JSON.*line 1 column 1[34]",
    "[]": "must be a JSON object",
}


@pytest.mark.parametrize("text", BAD_FILES, ids=BAD_FILES.values())
def test_a_bad_file_names_its_key(text):
    with pytest.raises(ValueError, match=BAD_FILES[text]):
        mup.Layout.from_json(text)


def test_a_file_and_a_dict_of_rules_are_told_apart():
    rules = {"head/kernel": {"scale": 2}}
    with pytest.raises(ValueError, match='Patterns go inside "rules"'):
        mup.Layout.from_json(json.dumps(rules))
    with pytest.raises(ValueError, match="form of a layout file"):
        mup.Layout(json.loads(mup.Layout(rules).to_json()))
    assert mup.resolve({"rules": np.ones(2)}, layout={"rules": {"scale": 2}})["rules"].scale == 2


def test_a_rule_that_is_typed_into_a_saved_table_amends_it():
    data = json.loads(mup.Layout(model=PARAMS).to_json())
    assert (data["format"], data["table"]["head/kernel"]["role"]) == (3, "head")
    data["rules"] = {"role:head": {"role": "hidden"}}
    spec = mup.resolve(PARAMS, layout=mup.Layout.from_json(json.dumps(data)))["head/kernel"]
    assert (spec.role, spec.scale) == ("hidden", 1)


def test_a_layout_with_a_table_reads_no_name_when_it_is_used(monkeypatch):
    layout, expected = mup.Layout(model=PARAMS), fields(PARAMS)
    _by_names.cache_clear()
    monkeypatch.delattr("optax_mup._spec.names.words.kind")
    assert fields(PARAMS, layout) == expected


@pytest.mark.parametrize("given", [{"model": PARAMS}, {"other_width": blank(w=(16, 32))}])
@pytest.mark.parametrize("number", [{}, {"format": 2}])
def test_a_missing_or_lower_format_number_loses_nothing(given, number):
    data = json.loads((layout := mup.Layout(**given)).to_json())
    del data["format"]
    assert mup.Layout.from_json(json.dumps(data | number)) == layout


def test_a_layout_cannot_be_changed():
    with pytest.raises(AttributeError, match="Make a new one"):
        mup.Layout(model=PARAMS).step_scaling = "optax"


def test_a_rules_switches_are_booleans():
    assert mup.Rule(constrained=np.False_) == mup.Rule(constrained=False)
    with pytest.raises(TypeError, match="`frozen` must be true or false"):
        mup.Rule(frozen="false")


def test_a_function_cannot_be_saved():
    with pytest.raises(ValueError, match="Pass `model=params`"):
        mup.Layout(lambda _: {}).to_json()


def test_no_weight_outlives_its_owner():
    model, wider = (eqx.nn.Linear(4, n, key=jax.random.key(0)) for n in (6, 12))
    layout = mup.Layout(lambda _: {}, model=model, other_width=wider)
    assert mup.resolve(model, layout=layout)["weight"].in_axes == (1,)
    alive = [weakref.ref(x) for x in jax.tree.leaves((model, wider))]
    del model, wider
    gc.collect()
    assert not any(x() is not None for x in alive)


def test_a_tree_is_inferred_once_for_a_whole_chain():
    rules = {"role:head": {"scale": 4}}
    tx = optax.chain(mup.adamw(0.1, layout=rules), mup.per_matrix(optax.identity(), layout=rules))
    _by_names.cache_clear()
    jax.eval_shape(lambda params: tx.update(params, tx.init(params), params), PARAMS)
    # One look-up for each `init` and `update`.
    assert (_by_names.cache_info().misses, _by_names.cache_info().hits) == (1, 3)


def test_the_cache_tells_trees_apart():
    weight = np.zeros((6, 4), np.float32)
    layer = eqx.nn.Linear(4, 6, use_bias=False, key=jax.random.key(0))
    assert [mup.resolve(x)["weight"].in_axes for x in ({"weight": weight}, layer)] == [(0,), (1,)]
    with pytest.raises(TypeError, match="has dtype int32"):
        mup.resolve({"weight": weight.astype(np.int32)})


def test_the_work_is_linear_in_the_leaves():
    def calls(layers):
        """Every layer is a sibling of all others, and has a rule of its own."""
        params = {"embed": blank(embedding=(50, 8)), "head": blank(kernel=(8, 50))}
        for i in range(layers):
            params[f"query_{i}"], params[f"out_{i}"] = (
                blank(kernel=(8, 2, 3)),
                blank(kernel=(2, 3, 8)),
            )
            params[f"linear_{i}"] = blank(weight=(8, 8), bias=(8,))
            params[f"conv_{i}"] = blank(kernel=(3, 1, 8))
        layout, events = {f"conv_{i}/kernel": {"frozen": True} for i in range(layers)}, []
        sys.setprofile(lambda *_: events.append(None))
        try:
            mup.resolve(params, layout=layout)
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(160) < 4.2 * calls(40)
