"""Saves and restores a run's weights and optimizer state, with Orbax."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath

from optax_mup._lab import storage
from optax_mup._lab.errors import UserError
from optax_mup._lab.train import cluster
from optax_mup._lab.train.paths import by_path

KEPT = 2
# Arrays by path, under `params` and `opt_state`.
Named = dict[str, dict[str, Any]]
# Checkpoints of early releases have no checksums. Damaged bytes most often read as huge numbers.
_LARGEST_SANE = 1e20


def folder_of(run: Path) -> epath.Path:
    if storage.in_bucket(run):
        return epath.Path(run) / "checkpoints"
    folder = epath.Path(run.absolute()) / "checkpoints"
    if "://" in str(folder):
        raise UserError(
            f"Orbax would take {run.absolute()} for the bucket of {folder}. Reach the folder "
            "through a link from elsewhere."
        )
    return folder


def saved_steps(run: Path) -> list[int]:
    """Those whose checkpoints were committed, from the latest back."""
    with storage.reading(run):
        folder = folder_of(run)
        steps = ocp.utils.checkpoint_steps(folder) if folder.exists() else []
    return sorted(steps, reverse=True)


@jax.jit
def _checksums(named: Named) -> Named:
    """The sum of each array's bits, which is the same on any mesh.

    Orbax keeps no checksum of the values, so a changed byte would be restored in silence.
    """
    bits = jax.tree.map(lambda x: x.view(f"uint{8 * x.dtype.itemsize}"), named)
    return jax.tree.map(lambda x: jnp.sum(x, dtype=jnp.uint32), bits)


@jax.jit
def _sane(named: Named) -> Named:
    return jax.tree.map(lambda x: jnp.all(jnp.abs(x) < _LARGEST_SANE), named)


def _changed(named: Named, checksums: Named | None) -> str | None:
    """The first array that is not as it was saved."""
    found = jax.device_get(_checksums(named) if checksums else _sane(named))
    for name, own in found.items():
        for path, value in own.items():
            if value != (checksums.get(name, {}).get(path) if checksums else True):
                return f"{name}/{path}"
    return None


def read(run: Path, step: int, like: Callable[[Named], Named]) -> Named:
    """The arrays that `like` picks, given the saved shapes. It raises on every process or none."""
    folder, named, checksums, cause = folder_of(run) / str(step), {}, None, None
    try:
        # A checkpointer would wait here for a process that has failed. Its handler does not.
        handler = ocp.PyTreeCheckpointHandler()
        saved: Any = handler.metadata(folder / "default")
        wanted, checksums = like(saved.tree), (saved.custom_metadata or {}).get("checksums")
        how = ocp.checkpoint_utils.construct_restore_args(wanted)
        args = ocp.args.PyTreeRestore(wanted, restore_args=how, partial_restore=True)
        named = handler.restore(folder / "default", args=args)
    except Exception as error:  # Orbax raises a bare `Exception` for an array it cannot read.
        cause = storage.reason(error)
    if (failed := cluster.first_of(cause is not None)) is not None:
        cause = cause or f"process {failed} cannot read its part"
    elif changed := _changed(named, checksums):
        cause = f"{changed} is not as it was saved"
    if cause:
        raise UserError(f"the checkpoint {run / 'checkpoints' / str(step)} is damaged ({cause})")
    return named


def read_latest(
    run: Path, like: Callable[[Named], Named], tell: Callable[[str], None]
) -> tuple[int, Named]:
    """Of the latest checkpoint that is whole, or step 0 if none was written."""
    # Every process tries the leader's list, since a network disk may show the others an older one.
    with cluster.together():
        own = saved_steps(run)
    damage = []
    for step in map(int, cluster.from_leader(" ".join(map(str, own))).split()):
        try:
            named = read(run, step, like)
        except UserError as error:
            damage.append(error)
            continue
        for error in damage:
            tell(f"Passed over: {error}.")
        return step, named
    if damage:
        raise UserError(
            f"{', and '.join(map(str, damage))}. Copy one again whole, or move {folder_of(run)} "
            "away to start from the first step."
        )
    return 0, {}


def _set_aside(run: Path, steps: Iterator[int]) -> None:
    """Frees the names of damaged checkpoints for the run to save again. None is deleted."""
    for step in steps:
        names = (run / f"damaged-checkpoint-{step}{'_' * n}" for n in itertools.count())
        with storage.writing(run):
            (folder_of(run) / str(step)).rename(next(n for n in names if not n.exists()))


class _Manager(ocp.CheckpointManager):
    def reached_preemption(self, step: int) -> bool:
        # Orbax asks JAX while it saves, also from a thread that is some steps behind. JAX takes
        # each question for news of this process's step, and could then pick one that has passed.
        return False


class Checkpoints:
    """Writes in the background. Orbax deletes the oldest only once the new one is committed."""

    def __init__(self, run: Path, done: int) -> None:
        """`done` is the step that the run goes on from."""
        with cluster.together():
            if cluster.leads():
                _set_aside(run, (step for step in saved_steps(run) if step > done))
        self._run, self._manager = run, None

    def _writing(self) -> Any:
        # TensorStore, which writes the arrays, reports a full disk as a `ValueError`.
        return storage.writing(self._run / "checkpoints", Exception)

    def save(self, step: int, trees: dict[str, Any]) -> None:
        """Returns once the arrays are copied to the host."""
        named = {name: by_path(tree) for name, tree in trees.items()}
        checksums = jax.tree.map(int, jax.device_get(_checksums(named)))
        args = ocp.args.StandardSave(named, custom_metadata={"checksums": checksums})
        with self._writing():
            options = ocp.CheckpointManagerOptions(
                max_to_keep=KEPT, cleanup_tmp_directories=True, lightweight_initialize=True
            )
            self._manager = self._manager or _Manager(folder_of(self._run), options=options)
            self._manager.save(step, args=args, force=True)

    def check(self) -> None:
        """Raises if a write has failed."""
        with self._writing():
            if self._manager:
                self._manager.check_for_errors()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        """Waits until the last checkpoint is committed."""
        # If the run has failed, its own error comes first, and the others may have left.
        with contextlib.suppress(UserError) if kind else cluster.together(), self._writing():
            if self._manager:
                self._manager.close()
