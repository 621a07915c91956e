"""`fastnerf` on a simulated GPU, which a child process would not have: the kernel check runs in this one.

    PYTHONPATH=../shared/tools python -m gpusim --races --processors 2 .ci/simulated.py fit SCENE ...

With --unchecked first, the check passes untried. It costs minutes here, and is repeated after any edit.
"""

import logging
import sys

from fastnerf import cli
from fastnerf.runs import check
from fastnerf.training import trial


class Strict(logging.Filter):
    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            sys.exit(record.getMessage())  # a run through PyTorch would show nothing
        return True


check.log.addFilter(Strict())
check.run_children = lambda jobs: [trial.attempt(job) for job in jobs]
if sys.argv[1:2] == ["--unchecked"]:
    del sys.argv[1]
    check._ranked = lambda backend, *_: [()] * backend.fused
cli.main()
