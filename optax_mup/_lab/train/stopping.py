"""What SIGTERM and Ctrl-C do while a run trains."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import orbax.checkpoint as ocp

from optax_mup._lab.errors import Preempted


class Requests:
    """The requests to stop that this process has had."""

    def __init__(self) -> None:
        self.interrupted = self.terminated = False
        # Whether the loop is running, and so will soon look at these.
        self.stepping = False
        self._steps = 0

    def stop_after_step(self) -> bool:
        """Call it once a step. It is true on every process at the same one."""
        # JAX stops at the step after the last one that it was told of, which is 0 until the first
        # call. So count from this start, or a resumed run would miss a signal while it compiles.
        self._steps, self.stepping = self._steps + 1, True
        return self.interrupted or self.terminated or ocp.utils.reached_preemption(self._steps)

    @contextlib.contextmanager
    def told_apart(self, tell: Callable[[str], None]) -> Iterator[None]:
        """The loop saves and stops alike for both signals, but Ctrl-C asks for no restart."""
        try:
            yield
        except Preempted as stop:
            if not self.interrupted:
                raise
            tell(f"Ctrl-C: {stop}")
            raise KeyboardInterrupt from None

    def stop_between_runs(self) -> None:
        if self.interrupted:
            raise KeyboardInterrupt
        if self.stop_after_step():
            raise Preempted("stopped by SIGTERM. The same command goes on from here.")
        self.stepping = False


@contextlib.contextmanager
def watched() -> Iterator[Requests]:
    requests, cluster = Requests(), jax.distributed.is_initialized()

    def interrupt(*_: Any) -> None:
        # The second Ctrl-C ends the process at once.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if cluster:
            # Leaving now would strand the others in a collective.
            signal.raise_signal(signal.SIGTERM)
            return
        # Between steps is the safe place to stop: anywhere else, an exception could cut a
        # checkpoint short, or be dropped by a finalizer. Only compiling is too long to wait for.
        requests.interrupted = True
        if not requests.stepping:
            raise KeyboardInterrupt

    def terminate(*_: Any) -> None:
        requests.terminated = True

    # `jax.distributed.initialize` has set a handler for SIGTERM, which tells the other processes.
    handlers = {signal.SIGINT: interrupt} | ({} if cluster else {signal.SIGTERM: terminate})
    # Only the main thread may set handlers.
    if threading.current_thread() is not threading.main_thread():
        handlers = {}
    with contextlib.ExitStack() as undo:
        for number, handler in handlers.items():
            if signal.getsignal(number) != signal.SIG_IGN:
                undo.callback(signal.signal, number, signal.signal(number, handler))
        yield requests
