import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from optax_mup._lab import entry
from optax_mup._lab.train import learner
from tests.lab import bucket
from tests.lab.helpers import (
    CHEAP,
    assert_same_run,
    before_step,
    main,
    metrics,
    status,
    steps_saved,
    terminate,
)

pytestmark = pytest.mark.usefixtures("no_run_plots")
FLAGS, RUN = f"{CHEAP} --checkpoint-every 2", "store/mine/a/run"


@pytest.fixture(autouse=True)
def _bucket(workspace):
    Path("store/mine").mkdir(parents=True)
    with bucket.standing_in("store"):
        yield
    assert not Path("gs:").exists()


def test_a_run_in_a_bucket_stops_resumes_and_is_sampled(capsys):
    with before_step(5, terminate):
        assert main(f"{FLAGS} --out gs://mine/a/run/ --resume") == 75
    assert (status(RUN), steps_saved(RUN), metrics(RUN)[-1]["step"]) == ("preempted", [4, 5], 5)
    assert main(f"{FLAGS} --out gs://mine/a/run") == 1
    assert "add `--resume`" in capsys.readouterr().err

    # A checkpoint that a kill cut short has its final name, but no commit file.
    shutil.copytree(f"{RUN}/checkpoints/5", f"{RUN}/checkpoints/6")
    os.remove(f"{RUN}/checkpoints/6/commit_success.txt")
    Path(RUN, "checkpoints/5/default/manifest.ocdbt").write_text("damaged")
    assert main("train --resume gs://mine/a/run") == 0
    printed = capsys.readouterr().out
    assert "gs://mine/a/run/checkpoints/5 is damaged" in printed
    assert "Resumed after step 4" in printed
    assert "checkpoints/6 was never committed" in printed
    assert Path(RUN, "damaged-checkpoint-5/commit_success.txt").exists()
    assert (status(RUN), steps_saved(RUN)) == ("finished", [8, 10])
    assert len(os.listdir(f"{RUN}/tensorboard")) == 2

    assert main("train gs://mine/a/run/config.toml --out local") == 0
    assert_same_run(RUN, "local")
    capsys.readouterr()
    texts = [
        (main(f"sample {run}"), capsys.readouterr().out) for run in ("local", "gs://mine/a/run")
    ]
    assert texts[0] == texts[1]


# Flax may import it, as it does the real one.
TENSORFLOW = {
    "__init__": "from . import errors, io",
    "errors": "NotFoundError = FileNotFoundError",
    "io": """
class Unusable:
    def __getattr__(self, name):
        raise SystemExit(f"tf.io.gfile.{name} was used")

gfile = Unusable()
""",
}
BESIDE_TENSORFLOW = f"""
import tensorflow
from optax_mup._lab import entry
from tests.lab import bucket

with bucket.standing_in("store"):
    for flags in ("{FLAGS} --out gs://mine/a/run", "sample gs://mine/a/run --length 1"):
        assert entry.main(flags.split()) == 0
"""


@pytest.mark.slow
def test_an_installed_tensorflow_is_not_the_way_to_a_bucket():
    """In a new interpreter, since `epath` chooses once."""
    Path("tensorflow").mkdir()
    for name, code in TENSORFLOW.items():
        Path(f"tensorflow/{name}.py").write_text(code)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    environment.pop("EPATH_USE_TF", None)
    command = [sys.executable, "-c", BESIDE_TENSORFLOW]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert (status(RUN), steps_saved(RUN)) == ("finished", [8, 10])


def test_the_only_checkpoint_is_kept_though_it_has_no_commit_file(capsys):
    with before_step(2, terminate):
        assert main(f"{FLAGS} --out gs://mine/a/run") == 75
    os.remove(f"{RUN}/checkpoints/2/commit_success.txt")
    assert main("train --resume gs://mine/a/run") == 0
    assert "checkpoints/2 was never committed" in capsys.readouterr().out
    assert Path(RUN, "damaged-checkpoint-2/default/_METADATA").exists()


def test_a_run_that_another_has_taken_writes_no_more(capsys):
    def taken():
        Path(RUN, ".lock").write_text("another process")

    with before_step(3, taken):
        assert main(f"{FLAGS} --out gs://mine/a/run") == 1
    assert "another process has resumed gs://mine/a/run" in capsys.readouterr().err
    assert (status(RUN), steps_saved(RUN), metrics(RUN)[-1]["step"]) == ("running", [2], 2)


@pytest.mark.slow
def test_an_experiment_in_a_bucket(monkeypatch, capsys):
    flags = CHEAP.replace("train", "sweep").replace("--learning-rate", "--learning-rates")
    assert main(f"{flags} --out gs://mine/sweep") == 0
    assert json.loads(Path("store/mine/sweep/results.json").read_text())["results"]
    assert Path("store/mine/sweep/plot.png").read_bytes().startswith(b"\x89PNG")
    monkeypatch.delattr(learner.Learner, "step")
    assert main(f"{flags} --out gs://mine/sweep") == 0
    assert "(done before)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--out s3://mine/run", "neither a local path nor gs://"),
        ("--out gcs://mine/run", "neither a local path nor gs://"),
        ("--out gs:/mine/run", "neither a local path nor gs://"),
        ("--out gs://", "neither a local path nor gs://"),
        ("--resume https://example.com/run", "neither a local path nor gs://"),
        ("--out gs://theirs/run", "gs://theirs/run: Anonymous caller"),
        ("--resume gs://theirs/run", "Anonymous caller"),
        ("--resume gs://mine/absent", "holds no run"),
        ("--out gs://mine/full", "never overwritten"),
        ("--data gs://mine/full", "Copy or mount it"),
    ],
)
def test_refusals(flags, message, capsys):
    Path("store/mine/full").mkdir()
    Path("store/mine/full/notes.txt").write_text("mine")
    assert entry.main(f"{CHEAP} {flags}".split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert sorted(os.listdir()) == ["store", "text.txt"]
    assert [path.name for path in Path("store").rglob("*.*")] == ["notes.txt"]
