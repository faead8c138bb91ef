"""Settings that the tests share, and readers of a run's folder.

Compiling takes far longer than these runs, and two runs share their compiled programs only if the
model, the batch, the rule and `steps` are all the same. So use `SSO` or `CHEAP` where possible.
"""

import itertools
import json
import signal
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from optax_mup._lab import entry
from optax_mup._lab.train import learner

TEXT = "the quick brown fox jumps over the lazy dog\n" * 50
TINY = "--width 16 --head-size 8 --layers 1 --context 16 --batch-size 8 --log-every 10"
SSO = f"train {TINY} --rule sso --steps 40 --checkpoint-every 20 --data text.txt"
# For tests that are not about the optimizer. The experiments' tests have these settings too.
CHEAP = f"train {TINY} --steps 10 --rule optax_adamw --learning-rate 0.01 --data text.txt"


def metrics(folder):
    lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=pytest.fail) for line in lines]


def main(flags):
    return entry.main(flags.split())


def status(folder):
    return json.loads(Path(folder, "run.json").read_text())["status"]


def steps_saved(folder):
    files = Path(folder).glob("checkpoints/*/default/_METADATA")
    return sorted(int(file.parents[1].name) for file in files)


def saved(folder):
    """The latest checkpoint."""
    step = Path(folder, "checkpoints", str(steps_saved(folder)[-1]))
    return ocp.StandardCheckpointer().restore(step.absolute() / "default")


def assert_same_run(one, other):
    jax.tree.map(np.testing.assert_array_equal, saved(one), saved(other))
    # The seconds that a record holds differ from run to run.
    kept = ("step", "loss", "validation_loss", "norms")
    records = [[[r.get(key) for key in kept] for r in metrics(run)] for run in (one, other)]
    assert records[0] == records[1]


def before_step(number, action):
    """A context in which `action` is called before the `number`th step from now."""
    real, count = learner.Learner.step, itertools.count(1)

    def step(self, batch):
        if next(count) == number:
            action()
        return real(self, batch)

    return mock.patch.object(learner.Learner, "step", step)


def terminate():
    signal.raise_signal(signal.SIGTERM)


def shard(file, tokens, magic=20240520, version=1, dtype="<u2", count=None):
    """Writes a file of llm.c's format."""
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(tokens) if count is None else count
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_bytes(header.tobytes() + np.array(tokens, dtype).tobytes())
