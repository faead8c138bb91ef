"""`optax-mup train`: sets up one run on every process, and tells the user how it goes."""

from collections.abc import Callable
from pathlib import Path

from jax.sharding import Mesh
from rich.console import Console
from rich.progress import Progress

from optax_mup._lab import storage, terminal
from optax_mup._lab.config import Config
from optax_mup._lab.data.corpus import Corpus
from optax_mup._lab.data.sources import load_corpus
from optax_mup._lab.errors import UserError
from optax_mup._lab.train import cluster, folder, loop, optimizer, sizes, stopping
from optax_mup._lab.train.folder import Record
from optax_mup._lab.train.log import FolderLog, Log
from optax_mup._lab.train.mesh import describe, make_mesh
from optax_mup._lab.train.resume import require_unchanged, stored_settings


def _token(config: Config) -> str:
    return "token" if config.tokens else "byte"


def _announce(console: Console, config: Config, corpus: Corpus, mesh: Mesh) -> None:
    for notice in filter(None, [*corpus.notices, cluster.idle_gpus()]):
        console.print(notice)
    source = config.tokens or config.data or "Python's standard library"
    size = f"{len(corpus.tokens):,} {_token(config)}s"
    console.print(f"Training with {config.rule} on {size} of {source}")
    if mesh.size > 1 or mesh.local_devices[0].platform != "cpu":
        console.print(describe(mesh))


def _conclude(console: Console, config: Config, outcome: Record, path: Path) -> None:
    promise = "" if optimizer.promises_bound(config) else " (these settings do not promise it)"
    console.print(f"validation loss {outcome['validation_loss']:.4f} nats per {_token(config)}")
    console.print(f"worst norm-to-bound ratio {outcome['worst_ratio']:.4f}{promise}")
    console.print(f"config, metrics and plot are in {path}")


def _shares_a_disk(config: Config) -> bool:
    """Whether all processes see the run folder. It raises if not and checkpoints need that."""
    path = storage.locate(cluster.from_leader(config.out or folder.RUNS))
    shared = cluster.all_see(path)
    with cluster.together():
        if not shared and cluster.leads() and any(path.glob("checkpoints/*")):
            raise UserError(
                f"the checkpoint in {path} is not on a disk that every process sees. Move the "
                "folder to one, or to a bucket."
            )
    if config.checkpoint_every and not shared:
        raise UserError(
            f"{path} is not on a disk that every process sees, so the weights could not be saved. "
            "Give `--out` a folder on one or gs://BUCKET/FOLDER, or `--checkpoint-every 0` to keep "
            "only the metrics."
        )
    return shared


def _watcher(console: Console, bar: Progress, steps: int) -> Callable[[int, Record | None], None]:
    task = bar.add_task("compiling", total=steps)

    def watch(step: int, record: Record | None) -> None:
        bar.update(task, completed=step)
        if record:
            news = f"loss {record['loss']:.3f}, {record['tokens_per_second']:,.0f} tokens/s"
            bar.update(task, description=news)
            # A log file shows no live bar, so it gets a line for each record.
            if not console.is_terminal:
                held = record.get("validation_loss")
                more = "" if held is None else f", validation loss {held:.4f}"
                console.print(f"step {step}: {news}{more}")

    return watch


def train(config: Config, resume: bool = False) -> None:
    path = storage.locate(config.out or "")
    cluster.join(config)
    console = terminal.console()
    console.quiet = not cluster.leads()
    with cluster.together():
        before = folder.read_run(path) if resume else {}
        mesh, corpus = make_mesh(config), load_corpus(config)
        if resume:
            require_unchanged(path, config, corpus.checksum)
        extended = bool(before) and stored_settings(path)["steps"] < config.steps
    cluster.require_same_run(config, corpus)
    if cluster.from_leader("new" if extended else before.get("status", "new")) == "finished":
        if cluster.leads():
            console.print("This run has already finished. To extend it, give more `--steps`.")
            _conclude(console, config, before, path)
        return
    with cluster.together():
        sizes.require_least_room(config, corpus.vocabulary, mesh)
    shared = _shares_a_disk(config)
    with stopping.watched() as requests:
        with cluster.together():
            log = FolderLog(config, corpus.checksum, resume) if cluster.leads() else Log()
        with log:
            log.path = storage.locate(cluster.from_leader(str(config.out or log.path)))
            _announce(console, config, corpus, mesh)
            with requests.ctrl_c_as_interrupt(console.print), terminal.bars(console) as bar:
                user = loop.User(requests, console.print, _watcher(console, bar, config.steps))
                outcome = loop.run(config, corpus, mesh, log, user, can_save=shared)
    if cluster.leads():
        _conclude(console, config, outcome, log.path)
