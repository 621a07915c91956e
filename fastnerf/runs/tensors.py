"""A run's safetensors files, each with a checksum and perhaps a position in its metadata."""

import json
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from fastnerf.core.errors import UserError
from fastnerf.core.files import atomic


@dataclass(frozen=True)
class Position:
    """How far training had come when a file was saved."""

    step: int = 0
    seconds: float = 0.0
    finished: bool = True


def write_tensors(path: Path, tensors: dict[str, Tensor], position: Position | None = None) -> None:
    with atomic(path) as partial:
        save(partial, on_host(tensors), position)


def on_host(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Dense copies on the CPU. A GPU's go to pinned memory, which is several times as fast."""
    copies = {k: x.detach().contiguous().to("cpu", non_blocking=True, copy=True) for k, x in tensors.items()}
    for device in {x.device for x in tensors.values() if x.is_cuda}:
        torch.cuda.synchronize(device)
    return copies


def save(path: Path, tensors: dict[str, Tensor], position: Position | None) -> None:
    """Takes the result of `on_host`. Other threads run meanwhile."""
    metadata = {"position": json.dumps(asdict(position))} if position else {}
    metadata["crc32"] = _checksum(tensors, metadata)
    ordinary = path.with_suffix(".mode")
    ordinary.touch()
    try:
        safetensors.torch.save_file(tensors, path, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error
    shutil.copymode(ordinary, path)  # the library's files are private to their owner
    ordinary.unlink()


def read_tensors(path: Path) -> tuple[dict[str, Tensor], Position]:
    with reading(path):
        tensors, metadata = safetensors.torch.load(path.read_bytes()), _metadata(path)
        if "crc32" in metadata and metadata["crc32"] != _checksum(tensors, metadata):  # format 1 has none
            raise ValueError("its contents do not match their checksum")
        return tensors, read_position(path)


def read_position(path: Path) -> Position:
    with reading(path):
        return Position(**json.loads(_metadata(path).get("position", "{}")))


def section(tensors: dict[str, Tensor], name: str) -> dict[str, Tensor]:
    return {
        key.removeprefix(name + "."): value for key, value in tensors.items() if key.startswith(name + ".")
    }


@contextmanager
def reading(path: Path, problem: str = "is damaged or unreadable") -> Iterator[None]:
    """Turn whatever a bad file raises into one message."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (
        *(OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError),
        safetensors.SafetensorError,
    ) as error:
        raise UserError(f"{path} {problem}: {' '.join(str(error).split())[:300]}.") from error


def _metadata(path: Path) -> dict[str, str]:
    """The header is JSON, after its length."""
    with path.open("rb") as file:
        length = min(int.from_bytes(file.read(8), "little"), path.stat().st_size)
        return json.loads(file.read(length)).get("__metadata__") or {}


def _checksum(tensors: dict[str, Tensor], metadata: dict[str, str]) -> str:
    total = zlib.crc32(metadata.get("position", "").encode())
    for name in sorted(tensors):
        if tensors[name].numel():
            total = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, total)
    return f"{total:08x}"
