"""Runs the command in a process of its own, to be killed or to join a cluster.

Each is forked from a server that has imported the trainer, which takes seconds, and that has not
started JAX's backend.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
from unittest import mock

import jax
import orbax.checkpoint as ocp

from optax_mup._lab import entry


def _command(flags, folder, output, options, environment, setting):
    with open(output, "w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.chdir(folder)
    os.environ.update(environment)
    for name, value in options.items():
        jax.config.update(name, value)
    with setting():
        status = entry.main(flags.split())
    # JAX does this at exit, but a forked process skips the exit handlers.
    jax.distributed.shutdown()
    sys.exit(status)


@contextlib.contextmanager
def started(flags, output, folder=".", options=(), environment=(), setting=contextlib.nullcontext):
    """Gives the process, and kills it on leaving. `options` are those of `jax.config`.

    `setting` makes a context for the command to run in.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["optax_mup._lab.cli", "optax_mup._lab.train.run"])
    process = context.Process(
        target=_command, args=(flags, folder, output, dict(options), dict(environment), setting)
    )
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def the_leader_cannot_save():
    real = ocp.CheckpointManager.save

    def save(*given, **named):
        if jax.process_index() == 0:
            raise ValueError("No space left on device")
        return real(*given, **named)

    return mock.patch.object(ocp.CheckpointManager, "save", save)
