"""Runs the command in a process of its own, to be killed or to join a cluster.

Each is forked from a server that has imported the trainer, which takes seconds, and that has not
started JAX's backend.
"""

import contextlib
import multiprocessing
import os
import sys

import jax

from optax_mup._lab import entry


def _command(flags, folder, output, options, environment):
    with open(output, "w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    os.chdir(folder)
    os.environ.update(environment)
    for name, value in options.items():
        jax.config.update(name, value)
    status = entry.main(flags.split())
    # JAX does this at exit, but a forked process skips the exit handlers.
    jax.distributed.shutdown()
    sys.exit(status)


@contextlib.contextmanager
def started(flags, output, folder=".", options=(), environment=()):
    """Gives the process, and kills it on leaving. `options` are those of `jax.config`."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["optax_mup._lab.cli", "optax_mup._lab.train.run"])
    process = context.Process(
        target=_command, args=(flags, folder, output, dict(options), dict(environment))
    )
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()
