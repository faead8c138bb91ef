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
        # Whether the training loop is running, and so will check these after its step.
        self.stepping = False
        self._steps = 0

    def stop_after_step(self) -> bool:
        """Whether to stop. Call it once a step: it is true on every process at the same one."""
        # After a signal, JAX stops at the step after the last that it was told of, or at step 1 if
        # it was told of none. So steps count from this start, and not from the run's first: a
        # resumed run would otherwise miss a signal that comes while it compiles.
        self._steps, self.stepping = self._steps + 1, True
        return self.interrupted or self.terminated or ocp.utils.reached_preemption(self._steps)

    @contextlib.contextmanager
    def ctrl_c_as_interrupt(self, tell: Callable[[str], None]) -> Iterator[None]:
        """The loop raises `Preempted` for both signals. After Ctrl-C, no restart is wanted."""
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
    """Turns signals into requests, and restores the earlier handlers on leaving."""
    requests, cluster = Requests(), jax.distributed.is_initialized()

    def interrupt(*_: Any) -> None:
        # The second Ctrl-C ends the process at once.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if cluster:
            # The other processes would wait for this one, so stop them all, as for SIGTERM.
            signal.raise_signal(signal.SIGTERM)
            return
        # While training, let the loop stop after its step: an exception here could cut a
        # checkpoint short, or be dropped by a finalizer. While compiling, stop at once.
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
