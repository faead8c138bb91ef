"""A run's folder. Later releases must open what this writes, so its format is numbered."""

import contextlib
import itertools
import json
import math
import os
from pathlib import Path
from typing import Any

import filelock

from optax_mup._lab.config import LAUNCH_KEYS, OWNER_FILE, SOURCE_KEYS, Config
from optax_mup._lab.errors import UserError

FORMAT = 1
Record = dict[str, Any]


def write(path: Path, text: str) -> None:
    """Leaves either the old file or the new one, whenever the process is killed."""
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(text, encoding="utf-8")
    os.replace(draft, path)


def to_json(value: Any, indent: int | None = None) -> str:
    """JSON has no NaN or infinity, and strict readers refuse Python's spelling of them."""
    finite = json.loads(json.dumps(value), parse_constant=lambda _: None)
    return json.dumps(finite, indent=indent) + "\n"


def from_json(text: str) -> Any:
    """Reads `null` as NaN, which undoes `to_json`."""
    return json.loads(
        text, object_hook=lambda row: {k: math.nan if v is None else v for k, v in row.items()}
    )


def resolved(config: Config) -> dict[str, Any]:
    """The settings to save. They omit the launch keys, so that the folder can be moved or rerun."""
    values = config.model_dump(exclude={*LAUNCH_KEYS, *config.unused_keys()}, exclude_none=True)
    return values | {
        key: str(Path(values[key]).expanduser().absolute()) for key in SOURCE_KEYS if key in values
    }


def read_run(path: Path) -> Record:
    """The contents of a folder's `run.json`, or nothing if no run has started there."""
    file = path / "run.json"
    if not file.is_file():
        return {}
    try:
        run = from_json(file.read_text(encoding="utf-8"))
        newer = run["format"] > FORMAT
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(f"{file} is damaged, or not a run's. Give another `--out`.") from None
    if newer:
        raise UserError(
            f"the run in {path} has format {run['format']}, and this release reads up to "
            f"{FORMAT}. Upgrade optax-mup."
        )
    return run


def read_records(path: Path) -> list[Record]:
    """The records in `metrics.jsonl`, which must hold at least one."""
    file = path / "metrics.jsonl"
    with contextlib.suppress(OSError, ValueError):
        # What follows the last line end is a record that a kill cut short.
        if lines := file.read_text(encoding="utf-8").split("\n")[:-1]:
            return [from_json(line) for line in lines if line]
    raise UserError(f"{file} is missing or damaged. Restore it, or move its folder away.")


def _take(path: Path, resume: bool, command: str) -> bool:
    """Marks the folder as the command's, and returns whether it may be used."""
    mark = path / OWNER_FILE
    if resume and (mark.exists() or read_run(path)):
        # A kill can leave the mark empty.
        owner = (mark.read_text(encoding="utf-8") or command) if mark.exists() else "train"
        if owner != command:
            raise UserError(f"{path} belongs to `optax-mup {owner}`. Give another `--out`.")
        return True
    try:
        path.mkdir(exist_ok=True)
        if any(path.iterdir()):
            return False
        # Creating the file claims the folder, even against a run that starts with this one.
        with mark.open("x", encoding="utf-8") as file:
            file.write(command)
    except FileExistsError:
        return False
    return True


def claim(
    config: Config, resume: bool, command: str = "train"
) -> tuple[Path, filelock.BaseFileLock]:
    """Locks a folder for the run. It must be empty or, with `resume`, belong to `command`."""
    if config.out is None:
        names = (Path("runs", f"{config.rule}-{number}") for number in itertools.count(1))
    else:
        names = [Path(config.out).expanduser()]
    for path in names:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if _take(path, resume, command):
                lock = filelock.FileLock(path / ".lock", timeout=0)
                lock.acquire()
                return path, lock
        except filelock.Timeout:
            raise UserError(
                f"another process is working in {path}. Wait for it, or give another `--out`."
            ) from None
        except OSError as error:
            raise UserError(
                f"cannot create the run folder {path}: {error.strerror}. Give another `--out`."
            ) from None
    ours = Path(str(config.out), "run.json").expanduser().exists()
    hint = ", or add `--resume`" if ours and not resume else ""
    raise UserError(
        f"{config.out} already exists and is never overwritten. Give another `--out`{hint}."
    )
