"""Convert stop signals to a flag that the training loop polls between steps."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_LAUNCHER_VARIABLES = ("ACCELERATE_DYNAMO_BACKEND", "TORCHELASTIC_RUN_ID")  # set by `accelerate launch` and by torchrun
_PARENT_PID = os.getppid()


@contextmanager
def capture_stop_signals() -> Iterator[Callable[[], int]]:
    """Yield a function that returns the SIGTERM or SIGINT received, or 0. A second Ctrl-C interrupts at once."""
    launched = any(name in os.environ for name in _LAUNCHER_VARIABLES)
    received: list[int] = []

    def handle_signal(signal_number: int, _: Any) -> None:
        if signal_number == signal.SIGINT and signal_number in received and not launched:  # launchers forward signals
            raise KeyboardInterrupt
        received.append(signal_number)

    def get_stop_signal() -> int:
        # On one GPU, `accelerate launch` exits on SIGTERM without forwarding it, which would orphan the run.
        return signal.SIGTERM if launched and os.getppid() != _PARENT_PID else max(received, default=0)

    signal_numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = {signal_number: signal.signal(signal_number, handle_signal) for signal_number in signal_numbers}
    try:
        yield get_stop_signal
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
