"""Sharing work among the processes that torchrun starts. In a lone process each function does nothing."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastnerf.core import peers
from fastnerf.core.errors import UserError


def start() -> None:
    """Join the other processes, if torchrun started this one."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        peers.watch()


def size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if size() > 1 else 0


def share[T](items: Sequence[T]) -> Sequence[T]:
    """This process's items."""
    return items[rank() :: size()]


def collect[T](results: list[T]) -> list[T]:
    """Every process's results for its `share`, in the order of the items."""
    if size() == 1:
        return results
    parts: list[list[T]] = [[] for _ in range(size())]
    with peers.needed():
        dist.all_gather_object(parts, results, peers.group)
    return [parts[index % size()][index // size()] for index in range(sum(map(len, parts)))]


def on_first[T](work: Callable[[], T]) -> T:
    """Run `work` in the first process only. All get its result, or its UserError."""
    if size() == 1:
        return work()
    outcome: list = [None]
    if rank() == 0:
        try:
            outcome[0] = work()
        except UserError as error:
            outcome[0] = error
    with peers.needed():
        dist.broadcast_object_list(outcome, 0, peers.group)
    if isinstance(outcome[0], UserError):
        raise outcome[0]
    return outcome[0]


@contextmanager
def entered_on_first(
    make: Callable[..., AbstractContextManager] | None, *arguments: Any, share: bool = True
) -> Iterator[Any]:
    """Hold `make(*arguments)` open in the first process only. With `share`, all get its value."""
    with ExitStack() as stack:

        def enter() -> Any:
            value = stack.enter_context(make(*arguments)) if make else None
            return value if share else None

        yield on_first(enter)


def average_(tensors: list[Tensor]) -> None:
    """Replace each tensor by its mean over the processes, in one exchange."""
    if size() > 1:
        flat = torch.cat([tensor.flatten() for tensor in tensors]) / size()
        with peers.needed():
            dist.all_reduce(flat)
        for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors])):
            tensor.copy_(part.view_as(tensor))


def maximum_(tensor: Tensor) -> Tensor:
    """Replace each element by its largest value in any process."""
    if size() > 1:
        with peers.needed():
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor


def latest(value: float) -> float:
    """The largest of the processes' values, exchanged on the host: all then agree on the time, or to stop."""
    return value if size() == 1 else float(maximum_(torch.tensor(value, dtype=torch.float64)))
