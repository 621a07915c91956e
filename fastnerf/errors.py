"""The one error that users are meant to see."""

from importlib import import_module
from types import ModuleType


class UserError(Exception):
    """Bad input or a missing resource. The message names the cause and the way forward."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the line that installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UserError(
            f"This needs {module} ({error}). In the fastnerf checkout, run: pip install '.[{extra}]'"
        ) from error
