"""`--dry-run`, and the counts that it prints."""

import os
import re
from pathlib import Path

import jax
import numpy as np
import pytest

from benchmarks import flops
from optax_mup._lab import settings
from optax_mup._lab.config import Config
from optax_mup._lab.train import learner, sizes
from optax_mup._lab.train.mesh import make_mesh
from tests.lab import processes
from tests.lab.helpers import CHEAP, main

pytestmark = pytest.mark.usefixtures("workspace")


@pytest.mark.parametrize("experts", [0, 3])
def test_the_counts_are_those_of_the_traced_model(experts):
    config = Config(width=64, layers=3, context=24, batch_size=2, experts=experts)
    graph, params = learner.blank_model(config, 100)
    assert sizes.parameters(config, 100) == sum(x.size for x in jax.tree.leaves(params))
    step = jax.jit(jax.grad(lambda p: learner.loss(graph, p, np.zeros((2, 25), np.int32))))
    counted = flops.matmul_flops(step.trace(params).jaxpr)
    assert sizes.flops(config, 100) == pytest.approx(counted, rel=1e-3)


def test_a_dry_run_allocates_and_writes_nothing(monkeypatch, capsys):
    monkeypatch.delattr(learner, "first_params")
    assert main(f"{CHEAP} --dry-run") == 0
    printed = capsys.readouterr().out
    assert f"Parameters: {12 * 16**2 + 2 * 256 * 16 + 3 * 16:,}" in printed
    assert "It fits in the" in printed
    assert os.listdir() == ["text.txt"]


@pytest.mark.slow
def test_a_dry_run_of_a_model_too_large_for_this_machine(monkeypatch, capsys):
    monkeypatch.delattr(learner, "first_params")
    monkeypatch.setattr(sizes, "capacity", lambda _: 10**10)
    big = "--width 8192 --head-size 128 --layers 32 --scan-layers --vocabulary 50304"
    assert main(f"{CHEAP} --dry-run {big} --mesh-fsdp 2") == 0
    printed = capsys.readouterr().out
    count = 12 * 32 * 8192**2 + 2 * 50304 * 8192 + 65 * 8192
    assert f"Parameters: {count:,}" in printed
    weights, state, total = map(float, re.findall(r"([\d.]+) GB", printed)[:3])
    # Adam has two moments.
    assert (weights, state) == pytest.approx((2 * count / 1e9, 4 * count / 1e9), rel=0.005)
    assert total > weights + state
    assert "does not fit in the 10.00 GB here" in printed
    assert os.listdir() == ["text.txt"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "devices", "compiled_for_h100s"), [("h100", 1, 37.1e9), ("h100x8", 8, 32.9e9)]
)
def test_the_estimate_for_a_gpu_is_near_the_compilers_figure(name, devices, compiled_for_h100s):
    if jax.device_count() < devices:
        pytest.skip(f"needs {devices} devices")
    config = settings.load(
        Path(__file__).parents[2] / f"configs/{name}.toml", {"scan_layers": True}
    )
    mesh = make_mesh(config, jax.devices()[:devices])
    shapes = learner.Learner(config, config.vocabulary, mesh)
    estimate = sizes.gpu_estimate(config, shapes.params, shapes.opt_state, mesh)
    assert estimate == pytest.approx(compiled_for_h100s, rel=0.1)


@pytest.mark.slow
def test_a_dry_run_plans_for_more_devices_than_there_are():
    flags = f"{CHEAP} --distributed --mesh-fsdp -1 --batch-size 16 --dry-run --devices 16"
    with processes.started(flags, "log") as process:
        process.join()
    assert "Mesh: data 1, fsdp 16, tensor 1" in Path("log").read_text()
    assert process.exitcode == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--devices 4", "is for `--dry-run`"), ("--dry-run --width 1000000", "which none has")],
)
def test_refusals(flags, message, capsys):
    assert main(f"{CHEAP} {flags}") == 1
    assert message in capsys.readouterr().err
