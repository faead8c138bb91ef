"""Starts the command that a command line asks for.

Flax and Matplotlib take seconds to import. The modules that need them are imported only once the
settings are read, so that `--help` and a typo are answered quickly.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from optax_mup._lab import settings, terminal
from optax_mup._lab.commands import Compare, CoordCheck, Grid, Sample, Sweep, Train
from optax_mup._lab.errors import UserError
from optax_mup._lab.experiments import plan
from optax_mup._lab.flags import parse


def _train(file: Path | None, flags: dict[str, Any]) -> None:
    given = {key: flags.pop(key) for key in Train.model_fields if key in flags}
    own = settings.validate(Train, None, {}, given)
    if own.devices and not own.dry_run:
        raise UserError(
            "`--devices` is for `--dry-run`. A run's are set by `--mesh-fsdp` and so on."
        )
    if (resume := own.resume) is not None:
        from optax_mup._lab.train.resume import config_of

        config = config_of(resume, file, flags)
    else:
        config = settings.load(file, flags)
    if own.dry_run:
        from optax_mup._lab.train.dry_run import dry_run

        dry_run(config, own.devices)
    else:
        from optax_mup._lab.train.run import train

        train(config, resume is not None)


def _sample(run: Path, flags: dict[str, Any]) -> None:
    given = settings.validate(Sample, None, {}, flags)
    from optax_mup._lab.train.sample import sample

    print(sample(run, given))


def _experiment(command: type[Grid], files: Sequence[Path], flags: dict[str, Any]) -> None:
    variants: list[plan.Variant[Any]] = plan.load(command, files, flags)
    out = plan.folder_of(files, variants)
    from optax_mup._lab.experiments import compare, coordinates, experiment, sweep

    variants = experiment.as_begun(variants, out)
    if command is Sweep:
        sweep.sweep(variants, out)
    elif command is Compare:
        compare.compare(variants, out)
    elif command is CoordCheck:
        coordinates.check(variants[0], flags.get("steps"), out)


def run(arguments: Sequence[str]) -> None:
    command, files, flags = parse(arguments)
    terminal.hide_repeated_errors()
    if issubclass(command, Grid):
        _experiment(command, files, flags)
    elif command is Sample:
        _sample(files[0], flags)
    else:
        _train(files[0] if files else None, flags)
