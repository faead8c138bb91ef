"""Starts the `optax-mup` command.

It stands outside the package, because importing any of that loads JAX, which takes seconds. Ctrl-C
has to work by then.
"""

import os
import signal
import sys
from types import FrameType


def _exit_at_once(number: int, _: FrameType | None) -> None:
    # A KeyboardInterrupt is dropped if it is raised in a callback of the garbage collector, and
    # JAX has one. Nothing needs saving until training starts, which sets its own handler.
    os.write(2, b"optax-mup: interrupted.\n")
    os._exit(128 + number)


def main() -> int:
    # A shell starts background jobs with Ctrl-C ignored. Leave it so.
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, _exit_at_once)
    from optax_mup._lab import entry

    status = entry.main()
    if status == 128 + signal.SIGINT:
        # XLA may still be compiling in a thread, which crashes if the interpreter is torn down.
        sys.stdout.flush()
        os._exit(status)
    return status
