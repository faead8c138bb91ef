"""The training loop: what is measured and saved when, and how a run ends."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.sharding import Mesh

from optax_mup._lab.config import Config
from optax_mup._lab.data.corpus import Corpus
from optax_mup._lab.errors import Diverged
from optax_mup._lab.train import rules
from optax_mup._lab.train.checkpoints import Checkpoints
from optax_mup._lab.train.folder import Record
from optax_mup._lab.train.learner import Learner
from optax_mup._lab.train.log import Log

# Called after each step, with its number and its record if one was made.
Watcher = Callable[[int, Record | None], None]

_VALIDATIONS = 5
# A bounded model cannot reach an infinite loss, so a run also counts as diverged at this multiple
# of the loss of a uniform guess.
_DIVERGED = 3


def _norms(learner: Learner) -> Record:
    """Each parameter's norm and bound in units, for its piece that is furthest out."""
    report, norms = learner.norms(), {}
    for path, row in report.items():
        worst = np.argmax(row.norm / row.bound)
        norm, bound = (float(np.ravel(x / row.unit)[worst]) for x in (row.norm, row.bound))
        norms[path] = {"norm": norm, "bound": bound}
    return {"worst_ratio": report.worst, "norms": norms}


def _state(learner: Learner) -> dict[str, Any]:
    return {"params": learner.params, "opt_state": learner.opt_state}


def _steps(
    config: Config, corpus: Corpus, mesh: Mesh, log: Log, saved: Checkpoints | None, watch: Watcher
) -> None:
    shape, start = (config.batch_size, config.context), time.monotonic()
    held_out, losses = corpus.validation(*shape), []
    validated = {math.ceil(config.steps * (i + 1) / _VALIDATIONS) for i in range(_VALIDATIONS)}
    rate, learner = rules.schedule(config), Learner(config, corpus.vocabulary, mesh)
    done = saved.latest() if saved else 0
    if saved and done:
        restored = saved.restore(_state(learner))
        learner.params, learner.opt_state = restored["params"], restored["opt_state"]
    log.rewind(done)
    start -= log.records[-1]["seconds"] if log.records else 0
    every, lap = config.checkpoint_every, time.monotonic()
    for step in range(done + 1, config.steps + 1):
        losses.append(learner.step(corpus.batch(config.seed, step - 1, *shape)))
        saves = every and (step % every == 0 or step == config.steps)
        # Log every saved step. A record averages the losses since the last one, and a resumed run
        # would not have those from before its checkpoint.
        if not (step == 1 or step % config.log_every == 0 or step in validated or saves):
            watch(step, None)
            continue
        loss = float(np.mean(losses))
        record: Record = {"step": step, "loss": loss, "learning_rate": float(rate(step - 1))}
        record["step_seconds"] = (time.monotonic() - lap) / len(losses)
        if step in validated:
            record |= learner.evaluate(held_out)
        log.append(record | _norms(learner) | {"seconds": time.monotonic() - start})
        watch(step, record)
        highest = float(np.max([loss, record.get("validation_loss", loss)]))
        if not highest < _DIVERGED * math.log(corpus.vocabulary):
            log.report(status="diverged")
            raise Diverged(
                f"the run diverged: the loss is {highest:.4g} at step {step}. Lower "
                f"`--learning-rate` from {config.learning_rate:g}. The metrics so far are in "
                f"{log.path}."
            )
        if saved and saves:
            saved.save(step, _state(learner))
        losses, lap = [], time.monotonic()


def run(
    config: Config, corpus: Corpus, mesh: Mesh, log: Log, watch: Watcher, can_save: bool = True
) -> Record:
    """Trains from the folder's latest checkpoint, if it has one, and returns the outcome."""
    try:
        used = can_save and (config.checkpoint_every or (log.path / "checkpoints").exists())
        _steps(config, corpus, mesh, log, Checkpoints(log.path) if used else None, watch)
        outcome = {
            "validation_loss": log.records[-1]["validation_loss"],
            "worst_ratio": float(np.max([record["worst_ratio"] for record in log.records])),
        }
        log.report(status="finished", **outcome)
    except KeyboardInterrupt:
        log.report(status="interrupted")
        raise
    finally:
        log.close()
    return outcome
