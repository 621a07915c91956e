"""The one error that users are meant to see."""

from importlib import import_module
from numbers import Integral, Real
from types import ModuleType


class UserError(Exception):
    """Bad input or a missing resource. The message names the cause and the way forward."""


class Mismatch(UserError):
    """A run was trained with other settings, or on another scene, than those now given."""


def check_range(name: str, value: float | None, low: float, high: float) -> None:
    """Refuse a number outside the limits, or a fraction where `low` is whole. None means unset."""
    kind = Integral if isinstance(low, int) else Real
    if value is not None and not (isinstance(value, kind) and low <= value <= high):
        raise UserError(f"{name} must be from {low} to {high}, not {value!r}")


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the line that installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UserError(
            f"This needs {module} ({error}). In the fastnerf checkout, run: pip install '.[{extra}]'"
        ) from error
