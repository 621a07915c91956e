"""Values from users and from files, made into the plain types that a dataclass declares."""

from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from fastnerf.core.errors import UserError

WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def converted(name: str, value: Any, kind: Any) -> Any:
    """NumPy's and PyTorch's numbers become Python's, and sequences tuples. Anything else is refused."""
    value = value.tolist() if hasattr(value, "tolist") else value
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):  # always `X | None`
        return None if value is None else converted(name, value, parts[0])
    if origin is Literal:
        if value not in parts:
            raise UserError(f"{name} must be one of {parts}, not {value!r}")
        return value
    if origin is tuple:
        count = None if parts[-1] is ... else len(parts)
        if not isinstance(value, list | tuple | range) or count not in (None, len(value)):
            raise UserError(f"{name} must be a list of {count or 'some'} values, not {value!r:.80}")
        return tuple(converted(name, x, parts[index if count else 0]) for index, x in enumerate(value))
    if kind is bool and value in (0, 1):
        return bool(value)
    allowed = (int, float) if kind is float else kind
    if not isinstance(value, allowed) or isinstance(value, bool) or value != value:  # the last is NaN
        raise UserError(f"{name} must be {WORDS[kind]}, not {value!r:.80}")
    return value
