"""`optax-mup train`: sets up one run on every process, and tells the user how it goes."""

from pathlib import Path

from rich.console import Console

from optax_mup._lab import terminal
from optax_mup._lab.config import Config
from optax_mup._lab.data.corpus import Corpus
from optax_mup._lab.data.sources import load_corpus
from optax_mup._lab.errors import UserError
from optax_mup._lab.train import cluster, folder, loop, placement, rules
from optax_mup._lab.train.folder import Record
from optax_mup._lab.train.log import FolderLog, Log
from optax_mup._lab.train.resume import require_unchanged


def _token(config: Config) -> str:
    return "token" if config.tokens else "byte"


def _announce(console: Console, config: Config, corpus: Corpus) -> None:
    if corpus.skipped:
        console.print(
            f"Files skipped as not UTF-8 text: {len(corpus.skipped)}, such as {corpus.skipped[0]}"
        )
    source = config.tokens or config.data or "Python's standard library"
    size = f"{len(corpus.tokens):,} {_token(config)}s"
    console.print(f"Training with {config.rule} on {size} of {source}")


def _conclude(console: Console, config: Config, outcome: Record, path: Path) -> None:
    promise = "" if rules.promises_bound(config) else " (these settings do not promise it)"
    console.print(f"validation loss {outcome['validation_loss']:.4f} nats per {_token(config)}")
    console.print(f"worst norm-to-bound ratio {outcome['worst_ratio']:.4f}{promise}")
    console.print(f"config, metrics and plot are in {path}")


def train(config: Config, resume: bool = False) -> None:
    cluster.join(config)
    console = terminal.console()
    console.quiet = not cluster.leads()
    path, before = Path(config.out or "").expanduser(), {}
    with cluster.together():
        mesh, corpus = placement.make_mesh(config), load_corpus(config)
        if resume:
            require_unchanged(path, config, corpus.checksum)
            before = folder.read_run(path)
    cluster.require_same_run(config, corpus)
    if cluster.from_leader(before.get("status", "new")) == "finished":
        if cluster.leads():
            console.print("This run has already finished.")
            _conclude(console, config, before, path)
        return
    with cluster.together():
        log = FolderLog(config, corpus.checksum, resume) if cluster.leads() else Log()
    log.path = Path(cluster.from_leader(str(log.path)))
    shared = cluster.all_see(log.path)
    with cluster.together():
        if not shared and cluster.leads() and any(log.path.glob("checkpoints/*")):
            raise UserError(
                f"the checkpoint in {log.path} is not on a disk that every process sees. Move the "
                "folder to one."
            )
    _announce(console, config, corpus)
    if mesh.size > 1:
        console.print("Mesh: " + ", ".join(f"{axis} {size}" for axis, size in mesh.shape.items()))
    if config.checkpoint_every and not shared:
        console.print(f"No checkpoints: they need {log.path} on a disk that every process sees.")

    with terminal.bars(console) as bar:
        task = bar.add_task("compiling", total=config.steps)

        def watch(step: int, record: Record | None) -> None:
            if before and not bar.tasks[0].completed:
                console.print(f"Resumed after step {step - 1}")
            bar.update(task, completed=step)
            if record:
                bar.update(task, description=f"loss {record['loss']:.3f}")
                if "validation_loss" in record and not console.is_terminal:
                    console.print(f"step {step}: validation loss {record['validation_loss']:.4f}")

        outcome = loop.run(config, corpus, mesh, log, watch, can_save=shared)
    _conclude(console, config, outcome, log.path)
