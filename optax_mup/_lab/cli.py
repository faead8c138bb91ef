"""Parses the command line. Each of the config's keys is a flag."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

import pydantic

from optax_mup._lab import config
from optax_mup._lab.config import Config
from optax_mup._lab.errors import UserError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def _add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", nargs="?", type=Path, help="a TOML file; flags override it")
    for key, field in Config.model_fields.items():
        options = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        text = f"{field.description}{': ' if options else ''}{', '.join(options)}"
        default = "" if field.default is None else f" (default: {field.default})"
        # A bare switch means true. It also takes a value, to undo the file's.
        switch: dict[str, Any] = {"nargs": "?", "const": "true"} if field.annotation is bool else {}
        spellings = dict.fromkeys([_flag(key), f"--{key}"])
        parser.add_argument(*spellings, dest=key, metavar="X", help=text + default, **switch)


def _settings(given: argparse.Namespace) -> Config:
    overrides = {}
    for key, field in Config.model_fields.items():
        if (text := getattr(given, key)) is not None:
            kind: Any = field.annotation
            try:
                overrides[key] = pydantic.TypeAdapter(kind).validate_strings(text)
            except pydantic.ValidationError as error:
                raise config.wrong_value(f"`{_flag(key)}`", error) from None
    return config.load(given.config, overrides)


def run(arguments: Sequence[str]) -> None:
    # An abbreviation that works today would turn ambiguous when a flag is added.
    parser = _Parser(prog="optax-mup", allow_abbrev=False)
    commands = parser.add_subparsers(required=True, metavar="command")
    about = "Train a muP transformer on text, with its weights bounded."
    _add_settings(commands.add_parser("train", help=about, description=about, allow_abbrev=False))
    given, unknown = parser.parse_known_args(arguments)
    if unknown:
        name = unknown[0].partition("=")[0]
        raise UserError(f"unknown argument {name!r}. {config.unknown_key(name.lstrip('-'))}")
    settings = _settings(given)

    # Flax and Matplotlib take seconds to import, which `--help` and a typo should not wait for.
    from optax_mup._lab.train import train

    train(settings)
