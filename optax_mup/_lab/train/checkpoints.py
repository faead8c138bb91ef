"""Saves and restores a run's weights and optimizer state, with Orbax."""

import contextlib
import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath

from optax_mup._lab import storage
from optax_mup._lab.errors import Abort, UserError
from optax_mup._lab.train import cluster
from optax_mup._lab.train.paths import by_path
from optax_mup._migrate import runs

KEPT = 2
# Arrays by path, under `params` and `opt_state`.
Named = dict[str, dict[str, Any]]
# Errors that do not mean damage: statuses of TensorStore and XLA, and HTTP codes from a bucket.
_TRANSIENT = re.compile(
    "UNAVAILABLE|DEADLINE_EXCEEDED|PERMISSION_DENIED|UNAUTHENTICATED|RESOURCE_EXHAUSTED|"
    r", (40[138]|429|5\d\d)$"
)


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


def steps_in(run: Path) -> tuple[list[int], list[int]]:
    """The steps whose checkpoints were committed, from the latest back, and the others."""
    with storage.reading(run):
        folder = folder_of(run)
        named = [x for x in folder.iterdir() if x.name.isdecimal()] if folder.is_dir() else []
        whole = {int(x.name): ocp.path.step.is_path_finalized(x) for x in named}
    steps = sorted(whole, reverse=True)
    return [step for step in steps if whole[step]], [step for step in steps if not whole[step]]


@jax.jit
def _checksums(named: Named) -> Named:
    """The sum of each array's bits, which is the same on any mesh.

    Orbax keeps no checksum of the values, so a changed byte would be restored in silence.
    """
    bits = jax.tree.map(lambda x: x.view(f"uint{8 * x.dtype.itemsize}"), named)
    return jax.tree.map(lambda x: jnp.sum(x, dtype=jnp.uint32), bits)


def _changed(named: Named, checksums: Named | None) -> str | None:
    """The first array that is not as it was saved."""
    found = jax.device_get(_checksums(named) if checksums else runs.plausible(named))
    for name, own in found.items():
        for path, value in own.items():
            if value != (checksums.get(name, {}).get(path) if checksums else True):
                return f"{name}/{path}"
    return None


class _Damaged(UserError):
    pass


def _out_of_reach(error: BaseException | None) -> BaseException | None:
    """The error or its cause, if that is the network, a permission or memory, and not damage."""
    while error:
        gone = isinstance(error, FileNotFoundError | NotADirectoryError)
        if (isinstance(error, OSError | MemoryError) and not gone) or _TRANSIENT.search(str(error)):
            return error
        error = error.__cause__
    return None


def read(run: Path, step: int, like: Callable[[Named], Named]) -> Named:
    """Restores what `like` asks for. `like` maps the saved shapes to shapes with shardings.

    It raises on every process or on none.
    """
    item, named, checksums, cause = folder_of(run) / str(step) / "default", {}, None, None
    name = f"the checkpoint {run / 'checkpoints' / str(step)}"
    with cluster.together():
        try:
            # Orbax's checkpointer has barriers, at which it would wait for a process that has
            # failed. The handler has none.
            handler = ocp.PyTreeCheckpointHandler()
            saved: Any = handler.metadata(item)
            wanted, checksums = like(saved.tree), (saved.custom_metadata or {}).get("checksums")
            how = ocp.checkpoint_utils.construct_restore_args(wanted)
            args = ocp.args.PyTreeRestore(wanted, restore_args=how, partial_restore=True)
            named = handler.restore(item, args=args)
        except Exception as error:  # Orbax raises a bare `Exception` for an array it cannot read.
            if transient := _out_of_reach(error):
                raise UserError(
                    f"cannot load {name}: {storage.reason(transient)}. It may well be whole, so "
                    "mend that and try again."
                ) from error
            cause = storage.reason(error)
    if (failed := cluster.first_of(cause is not None)) is not None:
        cause = cause or f"process {failed} cannot read its part"
    elif changed := _changed(named, checksums):
        cause = f"{changed} is not as it was saved"
    if cause:
        raise _Damaged(f"{name} is damaged ({cause})")
    return named


def read_latest(
    run: Path, like: Callable[[Named], Named], tell: Callable[[str], None]
) -> tuple[int, Named]:
    """The step and the arrays of the latest whole checkpoint, or step 0 if none was written."""
    # Every process tries the leader's list, since a network disk may show the others an older one.
    with cluster.together():
        own, _ = steps_in(run)
    damage = []
    for step in map(int, cluster.from_leader(" ".join(map(str, own))).split()):
        try:
            named = read(run, step, like)
        except _Damaged as error:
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


def _set_aside(run: Path, done: int, tell: Callable[[str], None]) -> None:
    """Renames the damaged checkpoints after step `done`, so that those steps can be saved again."""
    committed, uncommitted = steps_in(run)
    for step in uncommitted:
        tell(f"Passed over: the checkpoint {folder_of(run) / str(step)} was never committed.")
    # Orbax deletes uncommitted checkpoints. Keep them if there are no others: the folder may be a
    # copy that lost only the commit files.
    for step in [step for step in committed if step > done] + ([] if committed else uncommitted):
        names = (run / f"damaged-checkpoint-{step}{'_' * n}" for n in itertools.count())
        (folder_of(run) / str(step)).rename(next(name for name in names if not name.exists()))


class _Manager(ocp.CheckpointManager):
    def reached_preemption(self, step: int) -> bool:
        # Orbax would ask JAX about preemption from its saving thread, which is some steps behind.
        # JAX takes each such call as this process's step, and could choose to stop at a past one.
        return False


def _manager(folder: epath.Path) -> _Manager:
    options = ocp.CheckpointManagerOptions(
        max_to_keep=KEPT, cleanup_tmp_directories=True, lightweight_initialize=True
    )
    # Orbax 0.12 finds the parts of its packed format by a pattern that begins with the folder's
    # path. With a bracket in that, it finds none and commits a checkpoint that cannot be read.
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt="[" not in str(folder))
    return _Manager(folder, options=options, item_handlers=handler)


class Checkpoints:
    """Writes in the background. Orbax deletes the oldest only once the new one is committed."""

    def __init__(self, run: Path, done: int, tell: Callable[[str], None]) -> None:
        """`done` is the step that the run goes on from."""
        self._run, self._manager = run, None
        with cluster.together(), self._writing():
            if cluster.leads():
                _set_aside(run, done, tell)

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        # TensorStore, which writes the arrays, reports a full disk as a `ValueError`.
        return storage.writing(self._run / "checkpoints", Exception)

    def save(self, step: int, trees: dict[str, Any]) -> None:
        """Returns once the arrays are copied to the host."""
        named = {name: by_path(tree) for name, tree in trees.items()}
        checksums = jax.tree.map(int, jax.device_get(_checksums(named)))
        args = ocp.args.PyTreeSave(named, custom_metadata={"checksums": checksums})
        # Make the folder first. If that fails, all processes can still stop in order.
        with cluster.together(), self._writing():
            storage.make_folder(self._run / "checkpoints")
        with cluster.aborting(), self._writing():
            self._manager = self._manager or _manager(folder_of(self._run))
            self._manager.save(step, args=args, force=True)

    def check(self) -> None:
        """Raises on every process if a write has failed. Their threads may still be waiting."""
        with cluster.aborting(), cluster.together(), self._writing():
            if self._manager:
                self._manager.check_for_errors()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        """Waits until the last checkpoint is committed."""
        # If the run has failed, its own error comes first.
        first = contextlib.suppress(UserError) if kind else contextlib.nullcontext()
        with first, cluster.aborting(), self._writing():
            if self._manager and kind is not Abort:
                self._manager.close()
