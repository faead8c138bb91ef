"""Parses a command line into the command, its files and the flags that were given.

Every field of the command and of the config is a flag. Argparse splits the words, and Pydantic
converts them, so that a flag takes the same values as its key does in a file.
"""

import argparse
import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import pydantic

from optax_mup._lab import settings, storage
from optax_mup._lab.commands import COMMANDS, Command, Compare, Sample
from optax_mup._lab.config import SOURCE_KEYS, Config
from optax_mup._lab.errors import UserError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


class _Switch(argparse.Action):
    """A flag with an optional true or false. In `--remat big.toml`, the file is not its value."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        if values.endswith(".toml"):
            namespace.files, values = [*namespace.files, values], self.const
        setattr(namespace, self.dest, values)


# Arguments of `add_argument`, by a field's type in its JSON schema.
_FORMS: dict[str, dict[str, Any]] = {
    "boolean": {"metavar": "BOOL", "nargs": "?", "const": "true", "action": _Switch},
    "integer": {"metavar": "INT"},
    "number": {"metavar": "FLOAT"},
    "string": {"metavar": "TEXT"},
    "array": {"metavar": "NUMBER", "nargs": "+"},
}
_RESUME: dict[str, Any] = {"metavar": "FOLDER", "nargs": "?", "const": ""}


def _models(command: type[Command]) -> list[type[pydantic.BaseModel]]:
    return [command] if command is Sample else [command, Config]


def _add_flag(parser: argparse.ArgumentParser, key: str, schema: dict[str, Any]) -> None:
    # An optional field's schema lists its own type first, and then null.
    form = _RESUME if key == "resume" else _FORMS[schema.get("anyOf", [schema])[0]["type"]]
    about = schema["description"] + (f": {', '.join(schema['enum'])}" if "enum" in schema else "")
    if schema["default"] not in (None, ""):
        about += f" (default: {schema['default']})"
    parser.add_argument(f"--{key.replace('_', '-')}", help=about, **form)
    if "_" in key:
        parser.add_argument(f"--{key}", help=argparse.SUPPRESS, **form)


@functools.cache
def _parser() -> _Parser:
    # With no defaults, the result holds only the flags that were given.
    options: dict[str, Any] = {"allow_abbrev": False, "argument_default": argparse.SUPPRESS}
    parser = _Parser(prog="optax-mup", **options)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        own = commands.add_parser(
            name, help=command.__doc__, description=command.__doc__, **options
        )
        own.usage = "%(prog)s [PATH ...] [--key value ...]"
        own.add_argument(
            "files", nargs="*", action="extend", default=[], metavar="PATH", help=command.takes
        )
        for model in _models(command):
            for key, schema in model.model_json_schema()["properties"].items():
                _add_flag(own, key, schema)
    return parser


def _convert(key: str, kind: Any, text: str | list[str]) -> Any:
    if isinstance(text, list):
        # A list may be written as `1 2`, `1,2` or `[1, 2]`.
        text = re.findall(r"[^][,\s]+", " ".join(text))
    try:
        value = pydantic.TypeAdapter(kind).validate_python(text)
    except pydantic.ValidationError as error:
        raise settings.wrong_value(f"`--{key.replace('_', '-')}`", error) from None
    return list(value) if isinstance(text, list) else value


def parse(words: Sequence[str]) -> tuple[type[Command], list[Path], dict[str, Any]]:
    """With `--help`, prints the help and exits."""
    given, left = _parser().parse_known_args(words)
    texts = vars(given)
    command = COMMANDS[texts.pop("command")]
    kinds = {key: x.annotation for m in _models(command) for key, x in m.model_fields.items()}
    if unknown := [word.partition("=")[0] for word in left if word.startswith("-")]:
        hint = settings.suggest(unknown[0].lstrip("-"), kinds)
        raise UserError(f"unknown argument {unknown[0]!r}. {hint}")
    # Argparse takes only the first run of files, and leaves those that follow a later flag.
    files = texts.pop("files") + left
    flags = {key: _convert(key, kinds[key], text) for key, text in texts.items()}
    for key in flags.keys() & SOURCE_KEYS:
        # The shell turns an unquoted pattern into several words, and the flag gets only the first.
        suffix = Path(flags[key]).suffix
        if suffix not in ("", ".toml") and (more := [x for x in files if x.endswith(suffix)]):
            raise UserError(
                f"`--{key}` takes one path, but {more[0]} follows it. Give the folder, or put the "
                "pattern in quotes."
            )
    if files[1:] and command is not Compare:
        raise UserError(f"unknown argument {files[1]!r}. `{command.name}` takes {command.takes}.")
    if not files and command in (Compare, Sample):
        raise UserError(f"`{command.name}` needs {command.takes}. See its `--help`.")
    return command, [storage.locate(file) for file in files], flags
