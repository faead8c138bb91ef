"""Plain dicts, rules and splits, judged by the steps and norms that they give."""

import jax
import numpy as np
import optax
import pytest
from optax.contrib import MuonDimensionNumbers

import optax_mup as mup
from tests import references as ref
from tests.helpers import step_once, update_once
from tests.spec.reading import read


def blank(**shapes):
    return {path: np.zeros(shape, np.float32) for path, shape in shapes.items()}


def steepest(grads, layout):
    return update_once(mup.scale_by_msign(ns_steps=10, layout=layout), grads, grads)[0]


def test_plain_dicts():
    found = read(blank(w1=(4, 8), b1=(8,), w2=(3, 8), b2=(3,), mystery=(8, 8), t=(), v=(8,)))
    assert [found[path] for path in ("w1", "w2", "mystery")] == [
        "hidden io",
        "hidden oi",
        "hidden io",
    ]
    assert {found[path].split()[0] for path in ("b1", "b2", "t", "v")} == {"bias"}


def test_gpt2s_tables_are_known_by_their_names():
    params = {"wte": blank(weight=(50, 8)), "wpe": blank(weight=(12, 8))}
    assert set(read(params).values()) == {"embedding io"}


def test_another_width_tells_unnamed_tables_heads_and_stacks():
    def model(d):
        return blank(a=(50, d), z=(d, 50), m=(d, 4 * d), s=(3, d, d), q=(d, d // 4, 4))

    assert read(model(16), mup.Layout(other_width=model(32))) == {
        "a": "embedding io",
        "z": "head io",
        "m": "hidden io",
        "s": "hidden sio",
        "q": "hidden ioo",
    }
    with pytest.raises(ValueError, match="at another width"):
        read(model(16), mup.Layout(other_width=model(16)))


def test_a_pattern_that_matches_nothing_suggests_near_paths():
    params = {"blocks": [{"mlp": {name: blank(kernel=(4, 4)) for name in ("up", "down")}}]}
    with pytest.raises(ValueError, match=r"matches no parameter.* are 'blocks/0/mlp/down/kernel'"):
        mup.sso(0.1, layout={"dwon/kernel": mup.Rule(frozen=True)}).init(params)


def test_later_rules_override_only_the_fields_that_they_set():
    layout = {"*": mup.Rule(in_axes=1, out_axes=0), "z": mup.Rule("head")}
    assert read(blank(a=(4, 6), z=(4, 6)), layout) == {"a": "hidden oi", "z": "head oi"}


def test_axes_that_are_given_by_role_are_known_when_a_name_cuts_the_matrix():
    layout = {"role:hidden": mup.Rule(in_axes=1, out_axes=0)}
    assert read({"qkv": blank(weight=(24, 8))}, layout) == {"qkv/weight": "hidden oi/3"}


RULES = {
    "scaled": mup.Rule(scale=3.0),
    "wide": mup.Rule(radius=4.0),
    "fast": mup.Rule(lr_multiplier=5.0),
    "frozen": mup.Rule(frozen=True),
    "free": mup.Rule(constrained=False),
}
RADII = {"plain": 2, "scaled": 6, "wide": 4, "fast": 2}
STEPS = {"plain": 1, "scaled": 3, "wide": 1, "fast": 5, "free": 1}


@pytest.mark.slow_except("sso")
@pytest.mark.parametrize(
    "tx",
    [
        mup.sso(0.01, radius=2.0, layout=RULES),
        optax.chain(optax.sgd(0.01), mup.spectral_sphere_retract(0.01, 2.0, layout=RULES)),
        mup.muon(0.01, constraint="post_clip", radius=2.0, layout=RULES),
    ],
    ids=["sso", "sphere", "post clip"],
)
def test_rules_set_steps_and_radii(tx):
    gapped = ref.with_spectrum((16, 16), ref.spectra(16)["gapped"])
    params = {path: RADII.get(path, 9) * gapped for path in ("plain", *RULES)}
    grads = dict.fromkeys(params, ref.gaussian(16, 16))
    new, state = step_once(tx, params, grads)
    np.testing.assert_array_equal(new["frozen"], params["frozen"])
    for path, length in STEPS.items():
        assert ref.norm(new[path] - params[path]) == pytest.approx(0.01 * length, rel=0.03), path
    far, _ = step_once(tx, jax.tree.map(lambda x: 10 * x, params), grads)
    for path, radius in (RADII | {"free": 90, "frozen": 90}).items():
        assert ref.norm(far[path]) == pytest.approx(radius, rel=0.005), path
    assert set(mup.diagnostics(state)) == set(RADII)


@pytest.mark.parametrize("constraint", ["pre_decay", None])
def test_under_decay_a_radius_is_one_over_the_decay(constraint):
    params = dict.fromkeys(("plain", *RULES), np.eye(4, dtype=np.float32))
    how = {"constraint": constraint} if constraint else {"weight_decay": 0.5}
    new, _ = step_once(mup.muon(0.1, layout=RULES, **how), params, optax.tree.zeros_like(params))
    lost = {"plain": 0.05, "scaled": 0.05, "wide": 0.025, "fast": 0.25, "frozen": 0, "free": 0}
    assert {path: 1 - ref.norm(x) for path, x in new.items()} == pytest.approx(lost, abs=1e-5)


def test_a_frozen_integer_leaf_passes():
    params = {"w": ref.gaussian(4, 4), "index": np.arange(3, dtype=np.int32)}
    grads = jax.grad(lambda p: p["w"].sum(), allow_int=True)(params)
    new, _ = step_once(
        mup.sso(0.1, radius=2.0, layout={"index": mup.Rule(frozen=True)}), params, grads
    )
    np.testing.assert_array_equal(new["index"], params["index"])
    assert ref.norm(new["w"]) == pytest.approx(2, rel=0.01)


@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.parametrize("scaling", ["optax", "adam_rms"])
def test_optaxs_muon_is_reproduced_from_its_own_arguments(as_function, scaling):
    grads = {"w": ref.gaussian(24, 3, 2, 4)}
    specs = {"w": MuonDimensionNumbers(0, (2, 3))}
    specs = (lambda _, tree=specs: tree) if as_function else specs
    theirs = optax.contrib.muon(
        1.0,
        ns_coeffs=(1.5, -0.5, 0),
        ns_steps=30,
        muon_weight_dimension_numbers=specs,
        consistent_rms=0.2 if scaling == "adam_rms" else None,
    )
    ours = mup.muon(1.0, ns_steps=10, layout=mup.Layout(specs, step_scaling=scaling))
    expected, found = (update_once(tx, grads, grads)[0]["w"] for tx in (theirs, ours))
    assert ref.distance(found, ref.f64(expected)) < 1e-4


@pytest.mark.slow_except("split1-sizes1")
@pytest.mark.parametrize(("split", "sizes"), [(2, [20, 20]), ((16, 16, 4, 4), [16, 16, 4, 4])])
def test_each_piece_of_a_fused_weight_has_its_own_step_radius_and_state(split, sizes):
    layout = {"*": mup.Rule(in_axes=1, out_axes=2, split_out=split)}
    grads = ref.gaussian(3, 12, 40)
    grads[..., : sizes[0]] *= 50

    def pieces(x):
        return [piece for layer in ref.f64(x) for piece in np.hsplit(layer, np.cumsum(sizes[:-1]))]

    for step, gradient in zip(pieces(steepest(grads, layout)), pieces(grads), strict=True):
        assert ref.distance(step, ref.unit(gradient) * ref.msign(gradient)) < 1e-4
    new, state = step_once(
        mup.sso(0.1, radius=2.0, layout=layout), ref.gaussian(3, 12, 40, seed=1), grads
    )
    for weight in pieces(new):
        assert ref.norm(weight) == pytest.approx(2 * ref.unit(weight), rel=0.01)
    assert len(np.unique(mup.diagnostics(state)[""].multiplier)) == 3 * len(sizes)


def test_attention_split_by_head():
    grads = {"query": {"kernel": ref.gaussian(16, 4, 4)}, "out": {"kernel": ref.gaussian(4, 4, 16)}}
    assert read(grads, {"query/*": mup.Rule(split_out="heads")})["out/kernel"] == "hidden iio"
    layout = {"query/*": mup.Rule(split_out="heads"), "out/*": mup.Rule(split_in="heads")}
    steps = steepest(grads, layout)
    for head in range(4):
        query, out = (grads["query"]["kernel"][:, head], grads["out"]["kernel"][head])
        assert ref.distance(steps["query"]["kernel"][:, head], ref.msign(query) / 2) < 1e-4
        # The heads' outputs add up, so each takes a quarter of its own unit of 2.
        assert ref.distance(steps["out"]["kernel"][head], 2 * ref.msign(out) / 4) < 1e-4


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (mup.Rule(split_out=5), "a number that divides 12"),
        (mup.Rule(split_out=(4, 4)), "sizes that add up"),
        (mup.Rule(split_out="heads"), "needs an axis of heads"),
        (mup.Rule(split_out=2, split_in=2), "only on one side"),
        (mup.Rule("embedding", split_out=2), "only a hidden matrix"),
        (mup.Rule(in_axes=0, out_axes=0), "distinct"),
    ],
    ids=str,
)
def test_a_rule_that_does_not_fit_is_refused(rule, message):
    with pytest.raises(ValueError, match=message):
        read(blank(w=(8, 12)), {"w": rule})


def test_a_convolution_is_orthogonalised_as_one_matrix():
    kernel = ref.gaussian(3, 3, 4, 8)
    step = steepest({"conv": {"kernel": kernel}}, None)["conv"]["kernel"]
    matrix = kernel.reshape(36, 8)
    assert ref.distance(step.reshape(36, 8), ref.unit(matrix) * ref.msign(matrix)) < 1e-4
