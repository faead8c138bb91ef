import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest

from optax_mup._lab import entry, settings
from optax_mup._lab.train import learner, rules
from optax_mup._lab.train.paths import by_path
from tests.lab.test_input import CONFIGS

TINY = "--width 16 --head-size 8 --layers 1 --context 16 --batch-size 8 --log-every 10"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status = entry.main(["train", *arguments])
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    return run


def metrics(folder):
    lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=pytest.fail) for line in lines]


def test_a_run_and_its_rerun_from_the_resolved_config(command):
    Path("[red]$x$.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 50)
    status, printed = command(*TINY.split(), "--steps", "40", "--data", "[red]$x$.txt")
    assert status == 0
    assert "bytes of [red]$x$.txt" in printed
    assert "40/40" in printed

    records = metrics("runs/sso-1")
    run = json.loads(Path("runs/sso-1/run.json").read_text())
    assert (run["format"], run["status"]) == (1, "finished")
    assert run["validation_loss"] == records[-1]["validation_loss"] < 0.3 * records[0]["loss"]
    assert run["worst_ratio"] == pytest.approx(1, abs=0.01)
    assert f"validation loss {run['validation_loss']:.4f} nats" in printed
    assert f"norm-to-bound ratio {run['worst_ratio']:.4f}\n" in printed
    assert records[-1]["norms"]["blocks/0/mlp/up/kernel"] == pytest.approx(
        {"norm": 2, "bound": 2}, rel=0.01
    )
    assert Path("runs/sso-1/plot.png").read_bytes().startswith(b"\x89PNG")

    assert command("runs/sso-1/config.toml")[0] == 0
    assert [r["loss"] for r in metrics("runs/sso-2")] == [r["loss"] for r in records]


def test_a_diverging_run_stops(command):
    flags = f"{TINY} --rule adamw --learning-rate 1e30 --steps 5000 --out wild"
    status, printed = command(*flags.split())
    assert status == 1
    assert re.search(r"diverged.* at step 10?\. Lower `--learning-rate`", printed)
    assert metrics("wild")[-1]["step"] <= 10
    assert json.loads(Path("wild/run.json").read_text())["status"] == "diverged"


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_each_config_gives_a_step_that_fits_the_model(path):
    """`.ci/run` trains with each one, which is too slow for the suite."""
    config = settings.load(path, {})
    _, params = learner.blank_model(config, 256)
    tx = rules.optimizer(config)
    updates, _ = jax.eval_shape(lambda p: tx.update(rules.seen(config, p), tx.init(p), p), params)
    assert jax.tree.map(np.shape, by_path(updates)) == jax.tree.map(np.shape, by_path(params))
