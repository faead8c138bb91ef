"""Parses the command line. Each of the config's keys is a flag."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

import pydantic

from optax_mup._lab import settings
from optax_mup._lab.config import Config
from optax_mup._lab.errors import UserError
from optax_mup._lab.experiments import plan

# Each command's purpose, and the keys of the grid that it reads.
_COMMANDS: dict[str, tuple[str, dict[str, str]]] = {
    "train": ("Train a muP transformer on text, with its weights bounded.", {}),
    "coord-check": (
        "Check that no layer's activations, or their changes, depend on the width. It trains for "
        "5 steps, unless the flag --steps says otherwise.",
        {"widths": "to compare (default: 2, 4, 8 and 16 heads)"},
    ),
    "sweep": (
        "Find the best learning rate at each width or depth.",
        {
            "learning_rates": "to try (default: a quarter of learning_rate to 4 times it)",
            "widths": "to try (default: width if it is set, or else 2, 4 and 8 heads)",
            "depths": "numbers of layers to try, in place of widths",
            "seeds": "to average over (default: seed)",
        },
    ),
    "compare": (
        "Train several configs with several seeds.",
        {
            "learning_rates": "of which the first seed picks the best (default: learning_rate)",
            "seeds": "to train with (default: seed if it is set, or else 0, 1 and 2)",
        },
    ),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def _add_flag(parser: argparse.ArgumentParser, key: str, **how: Any) -> None:
    parser.add_argument(*dict.fromkeys([_flag(key), f"--{key}"]), dest=key, metavar="X", **how)


def _add_settings(parser: argparse.ArgumentParser) -> None:
    for key, field in Config.model_fields.items():
        options = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        text = f"{field.description}{': ' if options else ''}{', '.join(options)}"
        default = "" if field.default is None else f" (default: {field.default})"
        # A bare switch means true. It also takes a value, to undo the file's.
        switch: dict[str, Any] = {"nargs": "?", "const": "true"} if field.annotation is bool else {}
        _add_flag(parser, key, help=text + default, **switch)


def _parser() -> argparse.ArgumentParser:
    # An abbreviation that works today would turn ambiguous when a flag is added.
    parser = _Parser(prog="optax-mup", allow_abbrev=False)
    commands = parser.add_subparsers(required=True, metavar="command", dest="command")
    for name, (about, grid) in _COMMANDS.items():
        own = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        count = "+" if name == "compare" else "?"
        own.add_argument("config", nargs=count, type=Path, help="a TOML file; flags override it")
        for key, text in grid.items():
            _add_flag(own, key, nargs="+", help=text)
        if name == "train":
            text = "go on with the run in FOLDER; without one, with any that is in --out"
            own.add_argument("--resume", nargs="?", const="", metavar="FOLDER", help=text)
        _add_settings(own)
    return parser


def _parse(key: str, kind: Any, text: str) -> Any:
    try:
        return pydantic.TypeAdapter(kind).validate_strings(text)
    except pydantic.ValidationError as error:
        raise settings.wrong_value(f"`{_flag(key)}`", error) from None


def _flags(given: Mapping[str, Any]) -> dict[str, Any]:
    flags = {}
    for key, field in Config.model_fields.items():
        if given[key] is not None:
            flags[key] = _parse(key, field.annotation, given[key])
    for key, varied in plan.VARIED.items():
        if given.get(key) is not None:
            texts = " ".join(given[key]).strip("[]").replace(",", " ").split()
            kind = Config.model_fields[varied].annotation
            flags[key] = [_parse(key, kind, text) for text in texts]
    return flags


def _train(path: Path | None, flags: dict[str, Any], resume: str | None) -> None:
    if resume is not None:
        from optax_mup._lab.train.resume import config_of

        config = config_of(resume, path, flags)
    else:
        config = settings.load(path, flags)
    from optax_mup._lab.train.run import train

    train(config, resume is not None)


def _experiment(command: str, paths: Sequence[Path], flags: dict[str, Any]) -> None:
    keys = list(_COMMANDS[command][1])
    variants = plan.load(command, paths, flags, keys)
    # The same command then finds the same folder, which is what lets it be restarted.
    name = paths[0].stem if len(paths) == 1 else "+".join(sorted(v.slug for v in variants))
    name = variants[0].slug if name == "config" else name[:100]
    out = Path(variants[0].config.out or Path("runs", f"{command}-{name}")).expanduser()
    from optax_mup._lab.experiments import compare, coordinates, sweep

    if command == "coord-check":
        coordinates.check(variants[0], flags.get("steps"), out)
    else:
        (sweep.sweep if command == "sweep" else compare.compare)(variants, out)


def run(arguments: Sequence[str]) -> None:
    """Flax and Matplotlib take seconds to import, so `--help` and a typo are answered first."""
    given, unknown = _parser().parse_known_args(arguments)
    if unknown:
        name = unknown[0].partition("=")[0]
        hint = settings.suggest(name.lstrip("-"), vars(given).keys() - {"command", "config"})
        raise UserError(f"unknown argument {name!r}. {hint}")
    flags = _flags(vars(given))
    if given.command == "train":
        _train(given.config, flags, given.resume)
    else:
        paths = given.config if given.command == "compare" else filter(None, [given.config])
        _experiment(given.command, list(paths), flags)
