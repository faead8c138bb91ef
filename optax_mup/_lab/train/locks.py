"""Keeps two commands from writing to one run."""

import uuid
from pathlib import Path

import filelock

from optax_mup._lab import storage
from optax_mup._lab.errors import UserError


class DiskLock:
    """Refuses a second command. The system frees it when its holder ends, even by a kill."""

    def __init__(self, folder: Path) -> None:
        self._lock = filelock.FileLock(folder / ".lock", timeout=0)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise UserError(
                f"another process is working in {folder}. Wait for it, or give another `--out`."
            ) from None

    def confirm(self) -> None:
        """Raises if another command has taken the run."""

    def release(self) -> None:
        self._lock.release()


class BucketLock:
    """A bucket cannot tell whether a lock's holder is alive, so the latest command takes it."""

    def __init__(self, folder: Path) -> None:
        self._file, self._token = folder / ".lock", uuid.uuid4().hex.encode()
        storage.write(self._file, self._token)

    def confirm(self) -> None:
        with storage.writing(self._file):
            if self._file.read_bytes() != self._token:
                raise UserError(
                    f"another process has resumed {self._file.parent}, so this one stops. Start "
                    "each run only once."
                )

    def release(self) -> None:
        pass


Lock = DiskLock | BucketLock


def acquire(folder: Path) -> Lock:
    return BucketLock(folder) if storage.in_bucket(folder) else DiskLock(folder)
