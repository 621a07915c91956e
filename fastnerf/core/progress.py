"""Progress through a loop."""

import logging
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import rich.console
import rich.progress

log = logging.getLogger(__name__)
LINE_SECONDS = 10  # between plain lines


@contextmanager
def muted() -> Iterator[None]:
    """Drop remarks and warnings, for a look ahead at work that will make them itself or never be done."""
    logger = logging.getLogger("fastnerf")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def track[T](items: Sequence[T], label: str) -> Iterator[T]:
    """The items, with a bar on a terminal and otherwise a line in the log now and then."""
    if sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
        yield from rich.progress.track(
            items, label, console=rich.console.Console(stderr=True), transient=True
        )
        return
    last = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - last > LINE_SECONDS:
            log.info("%s: %d%%", label, 100 * done // len(items))
            last = time.monotonic()
        yield item
