"""The training loop: what is measured and saved when, and how a run ends."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from optax_mup._lab.config import Config
from optax_mup._lab.data.corpus import Corpus
from optax_mup._lab.errors import Diverged, Preempted, UserError
from optax_mup._lab.train import checkpoints, cluster, optimizer, sizes
from optax_mup._lab.train.checkpoints import Checkpoints
from optax_mup._lab.train.feed import Feed
from optax_mup._lab.train.folder import Record
from optax_mup._lab.train.learner import Learner
from optax_mup._lab.train.log import Log
from optax_mup._lab.train.stopping import Requests

_VALIDATIONS = 5
# A bounded model cannot reach an infinite loss, so a run also counts as diverged at this multiple
# of the loss of a uniform guess.
_DIVERGED = 3
# A run is stuck once the recipe has skipped this many steps in a row.
_STUCK = 20


class User(NamedTuple):
    """The loop's caller: its requests to stop, and the functions that show it the progress."""

    requests: Requests
    tell: Callable[[str], None]
    # Called after each step, with its number and its record if one was made.
    watch: Callable[[int, Record | None], None]


def _norms(learner: Learner) -> Record:
    """Each parameter's norm and bound in units, for its piece that is furthest out."""
    report, norms = learner.norms(), {}
    for path, row in report.items():
        worst = np.argmax(row.norm / row.bound)
        norm, bound = (float(np.ravel(x / row.unit)[worst]) for x in (row.norm, row.bound))
        norms[path] = {"norm": norm, "bound": bound}
    ceiling = float(np.max([x.max() for x in report.logits.values()]))
    found = {"worst_ratio": report.worst, "logit_ceiling": ceiling}
    return found | {"skipped_steps": report.skipped_steps, "norms": norms}


def _restore(learner: Learner, log: Log, user: User) -> int:
    """Gives the learner the latest whole checkpoint, if there is one, and returns its step."""
    done, arrays = checkpoints.read_latest(log.path, learner.targets, user.tell)
    if done:
        learner.restore(arrays)
        user.tell(f"Resumed after step {done}")
    return done


def _require_stable(config: Config, corpus: Corpus, record: Record, idle: int, log: Log) -> None:
    """Raises `Diverged` for a stuck run or a high loss. `idle` counts steps skipped in a row."""
    if idle >= min(_STUCK, config.steps):
        raise Diverged(
            f"the run is stuck: the {idle} steps up to step {record['step']} were all skipped, "
            "since their gradients were not finite. Start again with a lower `--learning-rate` "
            f"than {config.learning_rate:g}, or a lower `--radius`. The metrics so far are in "
            f"{log.path}."
        )
    highest = float(np.max([0 if idle else record["loss"], record.get("validation_loss", 0)]))
    if not highest < _DIVERGED * math.log(corpus.vocabulary):
        raise Diverged(
            f"the run diverged: the loss is {highest:.4g} at step {record['step']}. Lower "
            f"`--learning-rate` from {config.learning_rate:g}. The metrics so far are in "
            f"{log.path}."
        )


def _steps(
    learner: Learner,
    corpus: Corpus,
    feed: Feed,
    done: int,
    log: Log,
    saved: Checkpoints | None,
    user: User,
) -> int:
    """Trains on from step `done`, and returns the step at which it stopped."""
    config, losses, step = learner.config, [], done
    rate, every = optimizer.schedule(config), config.checkpoint_every
    validated = {math.ceil(config.steps * (i + 1) / _VALIDATIONS) for i in range(_VALIDATIONS)}
    with cluster.together():
        held_out = feed.validation()
    skipped, idle = learner.norms().skipped_steps if done else 0, 0
    lap = time.monotonic()
    start = lap - (log.records[-1]["seconds"] if log.records else 0)
    for step, batch in enumerate(feed.training(done), done + 1):
        losses.append(learner.step(batch))
        # Keep only one step queued on the devices, so that a request to stop is met soon.
        jax.block_until_ready(losses[-2:-1])
        stops = user.requests.stop_after_step()
        saves = stops or bool(every and (step % every == 0 or step == config.steps))
        # Log every saved step. A record averages the losses since the last one, and a resumed run
        # would not have those from before its checkpoint.
        if not (step == 1 or step % config.log_every == 0 or step in validated or saves):
            user.watch(step, None)
            continue
        ordered, seconds = np.sort(losses), (time.monotonic() - lap) / len(losses)
        measured = _norms(learner)
        # Leave skipped steps out of the mean. Only their number is known, so drop that many of the
        # highest losses. NaN sorts last.
        lost, skipped = measured["skipped_steps"] - skipped, measured["skipped_steps"]
        taken = ordered[: len(losses) - lost]
        loss, idle = (float(np.mean(taken)), 0) if len(taken) else (math.nan, idle + lost)
        record: Record = {"step": step, "loss": loss}
        record["learning_rate"] = float(rate(max(step - 1 - skipped, 0)))
        record["step_seconds"] = seconds
        record["tokens_per_second"] = config.batch_tokens / seconds
        if step in validated:
            record |= learner.evaluate(held_out)
        record |= measured | {"seconds": time.monotonic() - start}
        if lost:
            user.tell(
                f"Steps skipped by step {step}, for gradients that were not finite: {skipped}"
            )
        with cluster.together():
            if feed.failure:
                raise feed.failure
        if saved:
            saved.check()
        with cluster.together():
            log.append(record, flush=saves)
        user.watch(step, record)
        _require_stable(config, corpus, record, idle, log)
        if saved and saves:
            saved.save(step, learner.state)
        if stops:
            break
        losses, lap = [], time.monotonic()
    return step


@contextlib.contextmanager
def _memory_explained() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        with cluster.aborting():
            raise UserError(f"a device ran out of memory. {sizes.LESS_MEMORY}") from error


def run(
    config: Config, corpus: Corpus, mesh: Mesh, log: Log, user: User, can_save: bool = True
) -> Record:
    """Trains from the folder's latest checkpoint, if any, and gives the leader the outcome."""
    last: Record = {}
    with _memory_explained():
        learner = Learner(config, corpus.vocabulary, mesh)
        needed = sizes.peak_bytes(learner.compiled_step)
        with cluster.together():
            sizes.require_room(needed, mesh)
        if not (done := _restore(learner, log, user) if can_save else 0):
            learner.initialize()
        with cluster.together():
            log.rewind(done, user.tell)
        feed = Feed(config, corpus, mesh)
        unrecorded = cluster.leads() and done not in (record["step"] for record in log.records)
        if done == config.steps and cluster.first_of(unrecorded) is not None:
            # The last step was saved, but its record is lost. Measure the outcome again.
            last = learner.evaluate(feed.validation()) | _norms(learner)
        saved = Checkpoints(log.path, done, user.tell) if can_save else None
        with saved or contextlib.nullcontext():
            done = _steps(learner, corpus, feed, done, log, saved, user)
    if done < config.steps:
        kept = "which is saved. Resume to go on" if saved else "with no shared disk to save it on"
        raise Preempted(f"stopped on request after step {done}, {kept}. The run is in {log.path}.")
    outcome: Record = {}
    with cluster.together():
        # Only the leader has the records of earlier starts.
        if cluster.leads():
            records = [*log.records, last] if last else log.records
            outcome["validation_loss"] = records[-1]["validation_loss"]
            outcome["worst_ratio"] = float(np.max([record["worst_ratio"] for record in records]))
            log.report(status="finished", **outcome)
    return outcome
