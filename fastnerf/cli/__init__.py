"""The `fastnerf` command. Each subcommand imports its work when called, so that --help starts at once."""

import io
import logging
import os
import re
import sys
from collections.abc import Callable
from typing import Any

import tyro

from fastnerf.cli import ablation, editing, outputs, scenes, training
from fastnerf.core.errors import UserError
from fastnerf.core.version import VERSION

COMMANDS: dict[str, Callable[..., Any]] = (
    training.COMMANDS | outputs.COMMANDS | ablation.COMMANDS | scenes.COMMANDS | editing.COMMANDS
)


class _Stderr:
    """Whatever `sys.stderr` is now: a progress bar replaces it, to keep lines above itself."""

    def write(self, text: str) -> None:
        sys.stderr.write(text)


def main(arguments: list[str] | None = None) -> None:
    if (sys.argv[1:] if arguments is None else arguments) == ["--version"]:
        return print("fastnerf", VERSION)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as standard error does, for an ASCII terminal
    handler = logging.StreamHandler(_Stderr())
    logger = logging.getLogger("fastnerf")
    logger.handlers = [handler]
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    if "WORLD_SIZE" in os.environ:  # under torchrun
        from fastnerf.core import distributed

        distributed.start()
    try:
        tyro.extras.subcommand_cli_from_dict(
            COMMANDS,
            prog="fastnerf",
            description="Turn posed images into a scene that renders from new views.",
            args=arguments,
            config=(tyro.conf.OmitArgPrefixes, tyro.conf.FlagCreatePairsOff),
        )
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search(
            "out of memory|can't allocate memory", str(error)
        ):
            raise
        print("error: Out of memory. Free some, or lower the image size or --batch-rays.", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
