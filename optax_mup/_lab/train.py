"""The training loop: what is measured when, and how a run ends."""

import math
import time
from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh
from rich import progress
from rich.console import Console

from optax_mup._lab import cluster, data, placement, rules
from optax_mup._lab.config import Config
from optax_mup._lab.errors import UserError
from optax_mup._lab.folder import Log, Record, RunFolder
from optax_mup._lab.learner import Learner

_VALIDATIONS = 5
# A bounded model cannot reach an infinite loss, so a run also counts as diverged at this multiple
# of the loss of a uniform guess.
_DIVERGED = 3


class Outcome(NamedTuple):
    validation_loss: float
    worst_ratio: float


def _progress(console: Console) -> progress.Progress:
    return progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=console,
    )


def _norms(learner: Learner) -> Record:
    """Each parameter's norm and bound in units, for its piece that is furthest out."""
    report, norms = learner.norms(), {}
    for path, row in report.items():
        worst = np.argmax(row.norm / row.bound)
        norm, bound = (float(np.ravel(x / row.unit)[worst]) for x in (row.norm, row.bound))
        norms[path] = {"norm": norm, "bound": bound}
    return {"worst_ratio": report.worst, "norms": norms}


def _loop(config: Config, corpus: data.Corpus, mesh: Mesh, folder: Log, console: Console) -> None:
    shape, start = (config.batch_size, config.context), time.monotonic()
    held_out, losses = corpus.validation(*shape), []
    validated = {math.ceil(config.steps * (i + 1) / _VALIDATIONS) for i in range(_VALIDATIONS)}
    rate = rules.schedule(config, config.learning_rate)
    with _progress(console) as bar:
        task = bar.add_task("compiling", total=config.steps)
        learner = Learner(config, corpus.vocabulary, mesh)
        for step in range(1, config.steps + 1):
            losses.append(learner.step(corpus.batch(config.seed, step - 1, *shape)))
            bar.advance(task)
            if step > 1 and step % config.log_every and step not in validated:
                continue
            loss, losses = float(np.mean(losses)), []
            record = {"step": step, "loss": loss, "learning_rate": float(rate(step - 1))}
            if step in validated:
                record["validation_loss"] = learner.evaluate(held_out)
            folder.append(record | _norms(learner) | {"seconds": time.monotonic() - start})
            bar.update(task, description=f"loss {loss:.3f}")
            highest = float(np.max([loss, record.get("validation_loss", loss)]))
            if not highest < _DIVERGED * math.log(corpus.vocabulary):
                folder.report(status="diverged")
                raise UserError(
                    f"the run diverged: the loss is {highest:.4g} at step {step}. Lower "
                    f"`--learning-rate` from {config.learning_rate:g}. The metrics so far are in "
                    f"{folder.place}."
                )
            if step in validated and not console.is_terminal:
                console.print(f"step {step}: validation loss {record['validation_loss']:.4f}")


def train(config: Config) -> Outcome:
    cluster.join(config)
    # Paths are the user's text, so nothing in them is read as markup.
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.quiet = not cluster.leads()
    with cluster.together():
        mesh, corpus = placement.make_mesh(config), data.load(config.data, config.context)
    cluster.require_same_run(config, corpus.tokens)
    with cluster.together():
        folder = RunFolder(config) if cluster.leads() else Log()
    if corpus.skipped:
        console.print(
            f"Files skipped as not UTF-8 text: {len(corpus.skipped)}, such as {corpus.skipped[0]}"
        )
    source = config.data or "Python's standard library"
    console.print(f"Training with {config.rule} on {len(corpus.tokens):,} bytes of {source}")
    if mesh.size > 1:
        console.print("Mesh: " + ", ".join(f"{axis} {size}" for axis, size in mesh.shape.items()))
    try:
        _loop(config, corpus, mesh, folder, console)
    except KeyboardInterrupt:
        folder.report(status="interrupted")
        raise
    finally:
        folder.plot(config.rule)

    worst = float(np.max([record["worst_ratio"] for record in folder.records]))
    outcome = Outcome(folder.records[-1]["validation_loss"], worst)
    folder.report(status="finished", **outcome._asdict())
    promise = "" if rules.promises_bound(config) else " (these settings do not promise it)"
    console.print(f"validation loss {outcome.validation_loss:.4f} nats per byte")
    console.print(f"worst norm-to-bound ratio {worst:.4f}{promise}")
    console.print(f"config, metrics and plot are in {folder.place}")
    return outcome
