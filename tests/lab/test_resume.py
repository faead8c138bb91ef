import json
import os
import signal
import time
from pathlib import Path
from unittest import mock

import chex
import jax
import numpy as np
import pytest

from optax_mup._lab import settings
from optax_mup._lab.train import checkpoints, folder, learner
from tests.lab import processes
from tests.lab.helpers import CHEAP, SSO, assert_same_run, before_step, main, metrics, saved

pytestmark = [
    pytest.mark.xdist_group("sso_run"),
    pytest.mark.usefixtures("workspace", "no_run_plots"),
]


def interrupt(flags, steps):
    with before_step(steps + 1, mock.Mock(side_effect=KeyboardInterrupt)):
        assert main(flags) == 130


@pytest.mark.slow
def test_a_run_that_is_killed_three_times_ends_as_an_unbroken_one():
    flags = f"{CHEAP} --checkpoint-every 2"
    # This run comes first, so that the others find its programs in the compilation cache.
    assert main(f"{flags} --out b") == 0
    # While it starts, while it writes a checkpoint, and while it deletes the one before.
    for sign in ("config.toml", "checkpoints/[46].*", "checkpoints/8"):
        with processes.started(f"{flags} --out a --resume", os.devnull) as process:
            while not any(Path("a").glob(sign)) and process.is_alive():
                time.sleep(0.001)
        assert process.exitcode == -signal.SIGKILL
    with Path("a/metrics.jsonl").open("a") as file:
        file.write('{"step": 2')
    assert main("train --resume a") == 0
    assert_same_run("a", "b")
    assert saved("a")["params"]["blocks/0/mlp/up/kernel"].shape == (16, 64)


def test_an_interrupted_run_moves_with_its_text_and_is_not_run_twice(sso_run, monkeypatch, capsys):
    interrupt(f"{SSO} --out a", 25)
    assert folder.read_run(Path("a"))["status"] == "interrupted"
    os.rename("a", "b")
    os.rename("text.txt", "moved.txt")
    assert main("train --resume b --data moved.txt") == 0
    assert "Resumed after step 20" in capsys.readouterr().out
    assert_same_run("b", sso_run.folder)

    monkeypatch.delattr(learner.Learner, "step")
    assert main("train --resume b") == 0
    assert "already finished" in capsys.readouterr().out


@pytest.mark.slow_except("recipe")
@pytest.mark.parametrize("rule", ["optax_adamw", "recipe"])
def test_a_finished_run_is_extended_and_its_config_repeats_it(rule, capsys):
    assert main(f"{CHEAP} --rule {rule} --warmup 0.02 --cooldown 0.98 --out a") == 0
    assert main("train --resume a --steps 20") == 0
    assert "Resumed after step 10" in capsys.readouterr().out
    interrupt("train --resume a --steps 40", 12)
    assert main("train --resume a") == main("train --resume a --steps 40") == 0
    assert folder.read_run(Path("a"))["settings"]["extends"] == [10, 20]
    rates = {record["step"]: record["learning_rate"] for record in metrics("a")}
    assert rates[30] == pytest.approx(0.01 * 11 / (0.98 * 40))
    assert main("train a/config.toml --out b") == 0
    chex.assert_trees_all_close(saved("a")["params"], saved("b")["params"], atol=1e-4)
    assert main("train --resume a --steps 30") == 1


def test_a_run_with_no_last_checkpoint_is_not_extended(capsys):
    assert main(f"{CHEAP} --checkpoint-every 0 --out a") == 0
    before = Path("a/run.json").read_text()
    assert main("train --resume a --steps 20") == 1
    assert "no checkpoint of its last step" in capsys.readouterr().err
    assert Path("a/run.json").read_text() == before


def test_what_cannot_resume_is_refused_and_loses_nothing(capsys):
    interrupt(f"{SSO} --out a", 21)
    config, run = Path("a/config.toml").read_text(), Path("a/run.json").read_text()
    Path("other.txt").write_text("another text altogether\n" * 50)
    Path("edited.toml").write_text(config.replace("steps = 40", "steps = 80"))
    Path("mine").mkdir()
    Path("mine/config.toml").write_text("mine")

    def refusal(flags):
        assert main(flags) == 1
        (line,) = capsys.readouterr().err.splitlines()
        return line

    capsys.readouterr()
    for flags, message in {
        "train --resume a --learning-rate 0.1": "`learning_rate` is 0.1, but the run in a has 0.05",
        "train --resume a --rule muon": "`rule` is 'muon'",
        "train edited.toml --resume a": "`steps` is 80",
        "train --resume a --data other.txt": "`data` holds another corpus",
        "train --resume a --out b": "two folders",
        "train --resume absent": "holds no run",
        "train --resume": "needs a run",
        "train --resume --out mine": "never overwritten",
        f"{SSO} --out a": "add `--resume`",
    }.items():
        assert message in refusal(flags)
    _, lock = folder.claim(settings.load(None, {"out": "a"}), resume=True)
    assert "another process is working in a" in refusal("train --resume a")
    lock.release()
    assert (Path("a/config.toml").read_text(), Path("a/run.json").read_text()) == (config, run)
    assert os.listdir("mine") == ["config.toml"]

    Path("a/run.json").write_text(json.dumps({"format": folder.FORMAT + 1}))
    assert "Upgrade optax-mup" in refusal("train --resume a")


@pytest.mark.slow
def test_a_run_whose_only_checkpoint_is_damaged_is_refused_with_no_traceback():
    interrupt(f"{SSO} --out a", 21)
    for file in Path("a/checkpoints/20").rglob("manifest.ocdbt"):
        file.write_bytes(b"")
    # In a process of its own, so that whatever Orbax's threads print until its exit is seen.
    with processes.started("train --resume a", "output.txt") as process:
        process.join()
    assert process.exitcode == 1
    assert "optax-mup: the checkpoint a/checkpoints/20 is damaged" in Path("output.txt").read_text()
    assert "Traceback" not in Path("output.txt").read_text()
    assert metrics("a")[-1]["step"] == 20


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_a_checkpoint_restores_on_another_mesh():
    def on(count):
        mesh = jax.sharding.Mesh(jax.devices()[:count], ("fsdp",))
        return {
            "params": {"w": jax.device_put(np.arange(8.0), jax.NamedSharding(mesh, jax.P("fsdp")))}
        }

    with checkpoints.Checkpoints(Path("a"), 0, print) as writer:
        writer.save(3, on(1))
    restored = checkpoints.read(Path("a"), 3, lambda _: jax.tree.map(lambda x: 0 * x, on(2)))
    assert restored["params"]["w"].sharding == on(2)["params"]["w"].sharding
    np.testing.assert_array_equal(restored["params"]["w"], np.arange(8))
