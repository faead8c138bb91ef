"""Paths that may be on a disk or in a bucket, and what differs between the two."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from optax_mup._lab.errors import UserError

_BUCKET = "gs://"
# Two letters or more, since one would be a Windows drive.
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")


def in_bucket(path: Path) -> bool:
    return str(path).startswith(_BUCKET)


def locate(text: str) -> Path:
    """The folder or file that a user named."""
    if re.match(rf"{_BUCKET}[^/]", text):
        import fsspec.config
        from etils import epath

        # The client would otherwise list a folder once, and miss what other processes do to it.
        fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
        # An `epath.Path` has the methods of `pathlib.Path` that the trainer uses.
        return cast(Path, epath.Path(text))
    if _SCHEME.match(text):
        # Orbax stores arrays only on disks and in Google Cloud Storage.
        raise UserError(
            f"{text} is neither a local path nor gs://BUCKET/FOLDER. Give one of those. Other "
            "storage must be mounted as a disk."
        )
    return Path(os.path.expanduser(text))


def on_disk(text: str, key: str) -> Path:
    if _SCHEME.match(text):
        raise UserError(f"`{key}` is {text}, but a corpus is read from a disk. Copy or mount it.")
    return locate(text)


def reason(error: BaseException) -> str:
    """Why a read or a write failed, in one line."""
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    # TensorStore puts several long paths before the cause, and its own source files after it.
    short = re.sub(r' "[^"]*/[^"]*"| \[(source locations|tensorstore_spec|os_error).*', "", text)
    return short.splitlines()[0][:200].rstrip(".")


@contextlib.contextmanager
def explained(
    action: str, path: Path, remedy: str, failures: type[Exception] = OSError
) -> Iterator[None]:
    """Turns a failure of the disk or the bucket into one line."""
    # A bucket's client has errors of its own, as for missing credentials.
    failures = Exception if in_bucket(path) else failures
    try:
        yield
    except UserError:
        raise
    except failures as error:
        raise UserError(f"cannot {action} {path}: {reason(error)}. {remedy}") from error


def writing(
    path: Path, failures: type[Exception] = OSError
) -> contextlib.AbstractContextManager[None]:
    return explained("write", path, "Make room or allow writing there, and then resume.", failures)


def reading(path: Path) -> contextlib.AbstractContextManager[None]:
    return explained("read", path, "Check the path, and that you may read it.")


def make_folder(path: Path) -> None:
    """Does nothing in a bucket, which has only names with slashes in them."""
    if not in_bucket(path):
        path.mkdir(parents=True, exist_ok=True)


def write(path: Path, content: str | bytes) -> None:
    """Atomically: a kill at any moment leaves either the old file or the new one."""
    data = content.encode() if isinstance(content, str) else content
    with writing(path):
        if in_bucket(path):
            # An object appears only once it is whole.
            path.write_bytes(data)
            return
        draft = path.with_name(f".{path.name}.draft")
        try:
            draft.write_bytes(data)
            os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)


class GrowingFile:
    """A file that is added to. A bucket cannot append, so there `flush` writes it whole."""

    def __init__(self, path: Path, content: bytes) -> None:
        self._path, self._content = path, bytearray(content if in_bucket(path) else b"")
        write(path, content)

    def append(self, data: bytes) -> None:
        if in_bucket(self._path):
            self._content += data
            return
        with writing(self._path), self._path.open("ab") as file:
            file.write(data)

    def flush(self) -> None:
        if in_bucket(self._path):
            write(self._path, bytes(self._content))
