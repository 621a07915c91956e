"""Requests to stop: Ctrl-C, SIGTERM and SIGHUP. Only the main thread can handle them."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NoReturn

STOPS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


def stop(number: int) -> NoReturn:
    """End as the signal would have, but with every open block closed."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


def unwinding() -> AbstractContextManager:
    """Within the block, a signal that would end the process on the spot raises instead."""
    return _handled(stop, lambda handler: handler == signal.SIG_DFL)


@contextmanager
def deferred() -> Iterator[list[int]]:
    """Collect the requests in a list, for the caller to act on. Those that nohup ignores stay ignored."""
    received: list[int] = []
    with _handled(received.append, lambda handler: handler not in (signal.SIG_IGN, None)):
        yield received


@contextmanager
def _handled(act: Callable[[int], None], replaces: Callable[[Any], bool]) -> Iterator[None]:
    with ExitStack() as stack:
        for number in STOPS if threading.current_thread() is threading.main_thread() else []:
            if replaces(signal.getsignal(number)):
                stack.callback(signal.signal, number, signal.signal(number, lambda n, _: act(n)))
        yield
