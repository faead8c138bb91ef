"""Parses a command line with tyro, into the command, its config files and the flags given.

Tyro gets a `TypedDict` of each command's fields, so that it returns only the flags that were given.
Pydantic converts their text, so a flag takes the same values as its key does in a file.
"""

import contextlib
import functools
import operator
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, NoReturn, TypedDict, get_args, get_origin

import pydantic
import tyro
from pydantic.fields import FieldInfo

from optax_mup._lab import settings, storage
from optax_mup._lab.commands import COMMANDS, Command, Grid
from optax_mup._lab.config import SOURCE_KEYS, Config
from optax_mup._lab.errors import UserError

_PROGRAM = "optax-mup"
_HELP = ("-h", "--help")
# A negative number, a lone dash and text with a space are values, though they start with a dash.
_LOOKS_LIKE_A_FLAG = re.compile(r"-[^\d. ][^ ]*")


class Parsed(NamedTuple):
    command: type[Command]
    files: list[Path]
    flags: dict[str, Any]


class _Flag(NamedTuple):
    key: str
    field: FieldInfo
    # The type of its value, or of each value in its list.
    kind: Any
    is_list: bool

    @property
    def name(self) -> str:
        return "--" + self.key.replace("_", "-")

    @property
    def bare(self) -> str | None:
        """The value that it has when it is given without one, if it may be."""
        return "true" if self.kind is bool else "" if self.key == "resume" else None

    @property
    def metavar(self) -> str:
        if self.bare is not None:
            return "[BOOL]" if self.kind is bool else "[FOLDER]"
        if get_origin(self.kind) is Literal:
            return "NAME"
        types = {self.kind, *get_args(self.kind)}
        one = "INT" if int in types else "FLOAT" if float in types else "TEXT"
        return f"{one} [{one} ...]" if self.is_list else one

    @property
    def help(self) -> str:
        options = get_args(self.kind) if get_origin(self.kind) is Literal else ()
        return f"{self.field.description}{': ' if options else ''}{', '.join(options)}"

    def convert(self, text: str) -> Any:
        read = pydantic.TypeAdapter(self.kind).validate_strings
        try:
            if self.is_list:
                return [read(item) for item in text.strip("[]").replace(",", " ").split()]
            return read(text)
        except pydantic.ValidationError as error:
            raise settings.wrong_value(f"`{self.name}`", error) from None


def _flags_of(command: type[Command]) -> list[_Flag]:
    varied = command.varied() if issubclass(command, Grid) else {}
    fields = command.model_fields | ({} if command.reads_a_run else Config.model_fields)
    kinds = {key: fields[single].annotation for key, single in varied.items()}
    kinds |= {"layer_multipliers": float}
    return [
        _Flag(key, field, kinds.get(key, field.annotation), key in kinds)
        for key, field in fields.items()
    ]


def _argument(
    nargs: int | Literal["*"], metavar: str, read: Callable[[list[str]], Any], help: str, hint: str
) -> Any:
    """An annotation that tells tyro how to read one argument and how to show it in the help."""
    reader = tyro.constructors.PrimitiveConstructorSpec(
        nargs=nargs,
        metavar=metavar,
        instance_from_str=read,
        is_instance=lambda _: True,
        str_from_instance=lambda value: [str(value)],
    )
    return Annotated[Any, reader, tyro.conf.arg(help=help, help_behavior_hint=hint)]


def _option(flag: _Flag) -> Any:
    hint = "" if flag.field.default in (None, "") else f"(default: {flag.field.default})"
    return _argument(1, flag.metavar, lambda texts: flag.convert(*texts), flag.help, hint)


def _subcommand(command: type[Command]) -> Any:
    if command.reads_a_run:
        files = _argument("*", "RUN", list, "a run folder", "")
    elif command.many_files:
        files = _argument(
            "*", "CONFIG ...", list, "one or more TOML files; flags override them", ""
        )
    else:
        files = _argument("*", "CONFIG", list, "a TOML file; flags override it", "")
    fields = {"files": tyro.conf.Positional[files]}
    fields |= {flag.key: _option(flag) for flag in _flags_of(command)}
    given = TypedDict(command.__name__, fields, total=False)  # pyright: ignore
    about = " ".join(str(command.__doc__).split())
    return Annotated[given, tyro.conf.subcommand(command.name, description=about)]


def _run_tyro(words: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    commands = functools.reduce(operator.or_, map(_subcommand, COMMANDS.values()))
    return tyro.cli(commands, prog=_PROGRAM, args=words, return_unknown_args=True)


def _show_help(command: type[Command] | None) -> NoReturn:
    # A reader such as `head` may close the pipe before the help ends.
    with contextlib.suppress(BrokenPipeError):
        _run_tyro([command.name, "--help"] if command else ["--help"])
    raise SystemExit(0)


def _usage_error(cause: str, command: type[Command] | None = None) -> UserError:
    return UserError(f"{cause}. See `{_PROGRAM}{f' {command.name}' if command else ''} --help`.")


def _attach_values(command: type[Command], words: Sequence[str]) -> list[str]:
    """Rewrites every flag as one word, `--key=value`.

    Tyro has no flag with an optional value. One with any number of values would also take the
    config file in `--resume run c.toml` and in `--seeds=1,2 c.toml`.
    """
    flags = {flag.name: flag for flag in _flags_of(command)}

    def is_value(word: str) -> bool:
        name = word.partition("=")[0].replace("_", "-")
        return name not in flags and not _LOOKS_LIKE_A_FLAG.fullmatch(word)

    attached, left = [], list(words)
    while left and left[0] != "--":
        word = left.pop(0)
        if flag := flags.get(word.replace("_", "-")):
            values = []
            while left and is_value(left[0]) and (flag.is_list or not values):
                if flag.kind is bool and left[0].endswith(".toml"):
                    break
                values.append(left.pop(0))
            if not values and flag.bare is None:
                raise _usage_error(f"`{flag.name}` needs a value", command)
            word = f"{flag.name}={' '.join(values) if values else flag.bare}"
        elif word.startswith("-") and is_value(word):
            # A file's name, which tyro would take for a flag.
            word = f"./{word}"
        attached.append(word)
    return attached + left


def parse(words: Sequence[str]) -> Parsed:
    """With `--help`, prints the help and exits."""
    command = COMMANDS.get(words[0]) if words else None
    if any(word in _HELP for word in (words[: words.index("--")] if "--" in words else words)):
        _show_help(command)
    # Tyro would report these mistakes in a box of several lines, and with another exit status.
    if command is None:
        cause = f"unknown command {words[0]!r}" if words else "no command is given"
        raise _usage_error(f"{cause}. Start with one of {', '.join(COMMANDS)}")
    flags, unknown = _run_tyro([command.name, *_attach_values(command, words[1:])])
    files = flags.pop("files", [])
    for key in SOURCE_KEYS:
        # The shell turns an unquoted pattern into several words, and the flag gets only the first.
        if (suffix := Path(flags.get(key, "")).suffix) not in ("", ".toml") and (
            more := [name for name in files if name.endswith(suffix)]
        ):
            raise UserError(
                f"`--{key}` takes one path, but {more[0]} follows it. Give the folder, or put the "
                "pattern in quotes."
            )
    if unknown := unknown or ([] if command.many_files else files[1:]):
        name = unknown[0].partition("=")[0]
        hint = settings.suggest(name.lstrip("-"), [flag.key for flag in _flags_of(command)])
        raise UserError(f"unknown argument {name!r}. {hint}")
    if command.many_files and not files:
        raise _usage_error(f"`{command.name}` needs one or more config files", command)
    if command.reads_a_run and not files:
        raise _usage_error(f"`{command.name}` needs a run folder", command)
    return Parsed(command, [storage.locate(file) for file in files], flags)
