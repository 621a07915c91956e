"""Noticing that another process has gone, so that this one never waits for it.

The backends do not always notice. Gloo sleeps on for half an hour if a send was queued when its receiver
died, and nothing watches NCCL inside a CUDA graph.
"""

import atexit
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist

from fastnerf.core.errors import UserError

PATIENCE = 3.0  # seconds between checks
GONE = "Another process has stopped; its output or exit status says why. A fit carries on with --resume."

group: dist.ProcessGroup | None = None  # on the host, for waits that last as long as another process's work
_blocks: list[object] = []  # the `needed` blocks that are open, outermost first


def watch() -> None:
    """Every process calls this once, after joining the others."""
    global group
    group = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=timedelta(days=30)))
    threading.Thread(target=_exit_when_stranded, daemon=True).start()
    atexit.register(_leave)


def _leave() -> None:
    """Gloo's threads abort the process if they outlive the interpreter."""
    global group
    group = None
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def needed() -> Iterator[None]:
    """A block that cannot finish without the others. If one has gone it raises, or else ends the process."""
    block = object()
    _blocks.append(block)
    try:
        yield
    except RuntimeError as error:
        if _any_gone():
            raise UserError(GONE) from error
        raise
    finally:
        _blocks.remove(block)


def _any_gone() -> bool:
    """Offering to receive fails at once on a closed connection. Nothing is ever sent in reply."""
    if group is None:
        return False
    try:
        for peer in set(range(group.size())) - {group.rank()}:
            dist.irecv(torch.empty(1), peer, group)
    except RuntimeError:
        return True
    return False


def _exit_when_stranded() -> None:
    """A process may rightly leave just before this one ends the same block, so look twice."""
    stranded: list[object] = []
    while True:
        time.sleep(PATIENCE)
        waiting = _blocks[:1]
        if waiting and waiting == stranded:
            try:
                print(f"error: {GONE}", file=sys.stderr, flush=True)
            finally:
                os._exit(1)  # the wait cannot be interrupted; files are written whole or not at all
        stranded = waiting if waiting and _any_gone() else []
