import functools
import json
import re
import shutil
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from optax_mup._lab import entry, settings
from optax_mup._lab.train import learner, optimizer
from optax_mup._lab.train.paths import by_path
from tests.lab.helpers import CHEAP, before_step, main, metrics
from tests.lab.test_input import CONFIGS


@pytest.mark.xdist_group("sso_run")
def test_a_run_learns_keeps_its_bound_and_reports_both(sso_run):
    folder, printed = sso_run
    assert "bytes of [red]$x$.txt" in printed
    assert "40/40" in printed

    records = metrics(folder)
    run = json.loads((folder / "run.json").read_text())
    assert (run["format"], run["status"]) == (1, "finished")
    assert run["validation_loss"] == records[-1]["validation_loss"] < 0.3 * records[0]["loss"]
    assert run["worst_ratio"] == pytest.approx(1, abs=0.01)
    assert f"validation loss {run['validation_loss']:.4f} nats" in printed
    assert f"norm-to-bound ratio {run['worst_ratio']:.4f}\n" in printed
    assert records[-1]["norms"]["blocks/0/mlp/up/kernel"] == pytest.approx(
        {"norm": 2, "bound": 2}, rel=0.01
    )
    assert (folder / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.xdist_group("sso_run")
@pytest.mark.usefixtures("workspace", "no_run_plots")
def test_a_run_is_repeated_from_its_resolved_config(sso_run):
    shutil.copytree(sso_run.folder, "runs/sso-1")
    assert entry.main(["train", "runs/sso-1/config.toml"]) == 0
    assert [r["loss"] for r in metrics("runs/sso-2")] == [r["loss"] for r in metrics("runs/sso-1")]


@pytest.mark.usefixtures("workspace", "no_run_plots")
def test_tensorboard_reads_each_step_of_a_resumed_run_once(capsys):
    with before_step(8, mock.Mock(side_effect=KeyboardInterrupt)):
        assert main(f"{CHEAP} --checkpoint-every 4 --out a") == 130
    # This one stays open while the run goes back from step 6 to step 4.
    watching = EventAccumulator("a/tensorboard").Reload()
    assert watching.Scalars("loss")[-1].step == 6
    assert main("train --resume a") == 0
    records, path = metrics("a"), "blocks/0/mlp/up/kernel"
    for record in records:
        assert record["tokens_per_second"] == pytest.approx(8 * 16 / record["step_seconds"])
        record[f"ratio/{path}"] = record["norms"][path]["norm"] / record["norms"][path]["bound"]
    assert f"{records[-1]['tokens_per_second']:,.0f} tokens/s" in capsys.readouterr().out
    for board in (EventAccumulator("a/tensorboard").Reload(), watching.Reload()):
        for tag in ("loss", "learning_rate", "tokens_per_second", f"ratio/{path}"):
            assert [x.step for x in board.Scalars(tag)] == [r["step"] for r in records]
            assert [x.value for x in board.Scalars(tag)] == pytest.approx([r[tag] for r in records])


@pytest.mark.usefixtures("workspace")
def test_a_diverging_run_stops(capsys):
    assert entry.main(f"{CHEAP} --learning-rate 1e30 --steps 5000 --out wild".split()) == 1
    assert re.search(r"diverged.* at step 10?\. Lower `--learning-rate`", capsys.readouterr().err)
    assert metrics("wild")[-1]["step"] <= 10
    assert json.loads(Path("wild/run.json").read_text())["status"] == "diverged"
    assert Path("wild/plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.usefixtures("workspace")
def test_an_interrupted_run_keeps_its_plot(monkeypatch):
    def interrupted(self, batches):
        raise KeyboardInterrupt

    monkeypatch.setattr(learner.Learner, "evaluate", interrupted)
    assert entry.main(f"{CHEAP} --out a".split()) == 130
    assert Path("a/plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow_except("reparametrize", "optax_muon")
@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_each_config_gives_a_step_that_fits_the_model(path):
    """`.ci/run` trains with each one, which is too slow for the suite."""
    config = settings.load(path, {})
    (_, params), layout = learner.blank_model(config, 256), optimizer.read_layout(config, 256)
    tx, seen = optimizer.build(config, layout), functools.partial(optimizer.seen, config, layout)
    updates, _ = jax.eval_shape(lambda p: tx.update(seen(p), tx.init(p), p), params)
    assert jax.tree.map(np.shape, by_path(updates)) == jax.tree.map(np.shape, by_path(params))
