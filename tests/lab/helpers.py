"""Settings that the tests share, and readers of a run's folder.

Compiling takes far longer than these runs, and two runs share their compiled programs only if the
model, the batch, the rule and `steps` are all the same. So use `SSO` or `CHEAP` where possible.
"""

import json
from pathlib import Path

import orbax.checkpoint as ocp
import pytest

TEXT = "the quick brown fox jumps over the lazy dog\n" * 50
TINY = "--width 16 --head-size 8 --layers 1 --context 16 --batch-size 8 --log-every 10"
SSO = f"train {TINY} --steps 40 --checkpoint-every 20 --data text.txt"
# For tests that are not about the optimizer. The experiments' tests have these settings too.
CHEAP = f"train {TINY} --steps 10 --rule optax_adamw --learning-rate 0.01 --data text.txt"


def metrics(folder):
    lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=pytest.fail) for line in lines]


def saved(folder):
    (step,) = Path(folder, "checkpoints").iterdir()
    return ocp.StandardCheckpointer().restore(step.absolute() / "default")
