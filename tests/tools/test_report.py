import re

import jax
import numpy as np
import pytest

import optax_mup as mup
from tests import references as ref
from tests.helpers import step_once, stepper

PARAMS = {"w": ref.gaussian(12, 48), "scale": np.float32([0.5, -1.5])}


def test_the_report_measures_afresh():
    start = PARAMS | {"w": PARAMS["w"] / 10}
    params, state = step_once(mup.sso(0.1, radius=2.0), start, PARAMS)
    assert mup.norm_report(params, state).worst == pytest.approx(1, abs=1e-4)
    report = mup.norm_report(params | {"w": 3 * params["w"]}, state)
    assert report["w"].norm == pytest.approx(3 * ref.norm(params["w"]), rel=1e-5)
    assert report["w"].diagnostics.norm == report["w"].bound == 4
    assert report.worst == report["w"].ratio == pytest.approx(3, rel=1e-4)
    assert str(report).splitlines()[2].split()[:6] == ["w", "hidden", "6", "2", "3.0000", "2"]


@pytest.mark.slow
def test_the_report_is_accurate_on_any_spectrum(real):
    for weights in (ref.family((96, 160)), real[0][0]):
        report = mup.norm_report(weights, layout={"*": mup.Rule(in_axes=1, out_axes=2)})
        np.testing.assert_allclose(report[""].norm, ref.norm(weights), rtol=2e-4)


def test_a_stack_is_judged_by_its_worst_slice():
    stack = np.float32([1, 6, 2])[:, None, None] * np.eye(4, dtype=np.float32)
    report = mup.norm_report(stack, layout={"*": mup.Rule(in_axes=1, out_axes=2)})
    assert report.worst == pytest.approx(3)


def test_without_a_constraint_the_radius_is_the_yardstick():
    report = mup.norm_report(PARAMS, mup.muon(0.1).init(PARAMS), radius=3.0)
    assert report["scale"].ratio == 0.5
    assert report["w"].ratio == pytest.approx(ref.norm(PARAMS["w"]) / 6, rel=1e-5)
    assert np.isnan(mup.norm_report(PARAMS | {"w": np.nan * PARAMS["w"]}).worst)


def test_an_rms_bound_is_reported_in_rms():
    row = mup.norm_report(PARAMS, mup.hyperball(0.1).init(PARAMS))["w"]
    assert row.measured_in == "rms"
    assert row.norm == row.bound == pytest.approx(ref.rms(PARAMS["w"]))


def test_diagnostics_work_under_jit():
    _, state = step_once(mup.sso(0.1), PARAMS, {**PARAMS, "w": ref.gaussian(12, 48, seed=1)})
    found = jax.jit(mup.diagnostics)(state)
    assert (found["w"].u.shape, found["w"].v.shape) == ((12,), (48,))
    assert abs(found["w"].residual) < 1e-3
    assert found["scale"].u is None


def test_describe_shows_the_units_that_the_optimizers_use():
    def forward(p, tokens):
        x = p["table"][tokens]
        for _ in range(6):
            x += jax.nn.relu(x * p["gain"] @ p["up"]) @ p["down"]
        return x @ p["out"]

    shapes = {"table": (9, 4), "gain": (4,), "up": (4, 12), "down": (12, 4), "out": (4, 9)}
    params = {path: ref.gaussian(*shape) for path, shape in shapes.items()}
    layout = mup.infer_layout(forward, params, np.arange(3))
    lines = mup.describe(params, layout=layout).split("\n\n")[0].splitlines()
    header, *rows = (re.split(r"\s{2,}", line) for line in lines)
    assert [row[0] for row in rows if row[-2] != row[-3]] == ["down", "gain", "table"]
    for column, tx in (
        ("recipe", mup.recipe(10, radius=1.0, layout=layout)),
        ("unit", mup.spectral_post_clip(1.0, layout=layout)),
    ):
        used = {p: float(x.bound) for p, x in mup.diagnostics(jax.jit(tx.init)(params)).items()}
        assert {x[0]: float(x[header.index(column)]) for x in rows} == pytest.approx(used, 1e-3)


def test_describe_gives_reasons_and_the_models_duties():
    shapes = {"embedding": (50, 16), "query/kernel": (16, 2, 8)}
    params = {path: jax.ShapeDtypeStruct(shape, np.float32) for path, shape in shapes.items()}
    table, warning, duties = mup.describe(params).split("\n\n")
    assert [re.split("[;:]", " ".join(line.split()))[0] for line in table.splitlines()[1:]] == [
        "embedding (50, 16) embedding 0 1 - 1->16 4 6 named as an embedding",
        "query/kernel (16, 2, 8) hidden 0 1,2 - 16->16 1 1 named as a query, key or value",
    ]
    assert "seems to have no head" in warning
    assert all(word in duties for word in ("1 / head size", "tied", "sqrt(width)", "1 / layers"))


@pytest.mark.parametrize(
    "tx",
    [mup.sso(0.1), mup.muon(0.1, constraint="post_clip", radius=30.0), mup.recipe(10, radius=3.0)],
    ids=["sphere", "clip", "recipe"],
)
def test_the_scalars_under_jit_are_the_true_ratios(tx):
    # The first step may find the weights above their bound, and says so.
    params, state = stepper(tx)(*step_once(tx, PARAMS, PARAMS), PARAMS)
    scalars, bounds = jax.jit(mup.scalar_diagnostics)(state), mup.diagnostics(state)
    assert {(x.shape, x.dtype) for x in scalars.values()} == {((), np.dtype("float32"))}
    true = {"w": ref.norm(params["w"]), "scale": np.abs(params["scale"]).max()}
    ratios = {f"ratio/{path}": float(true[path] / bounds[path].bound) for path in true}
    for name, ratio in (ratios | {"worst_ratio": max(ratios.values())}).items():
        assert float(scalars[name]) == pytest.approx(ratio, rel=0.01)


def test_the_scalars_take_a_stacks_worst_slice_and_are_empty_with_no_constraint():
    stack = {"w": np.float32([0.5, 1.5, 1])[:, None, None] * np.eye(4, dtype=np.float32)}
    tx = mup.spectral_post_clip(2.0, layout={"*": mup.Rule(in_axes=1, out_axes=2)})
    expected = {"ratio/w": 0.75, "worst_ratio": 0.75}
    assert jax.tree.map(float, mup.scalar_diagnostics(tx.init(stack))) == pytest.approx(expected)
    assert mup.scalar_diagnostics(mup.muon(0.1).init(PARAMS)) == {}
