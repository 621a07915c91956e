"""A GPU's fp16 arithmetic on a CPU, whose own fp16 products are too slow to train with."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def _wide(x):
    return x.float() if x.dtype == torch.float16 else x


# The forms with `out` are other operators, so these do not call themselves.
def _mm(x, y):
    x_wide = _wide(x)
    return torch.mm(x_wide, _wide(y), out=x_wide.new_empty(0)).to(x.dtype)


def _addmm(bias, x, y, **scales):
    x_wide = _wide(x)
    return torch.addmm(_wide(bias), x_wide, _wide(y), **scales, out=x_wide.new_empty(0)).to(x.dtype)


def _addmm_(total, x, y, **scales):
    return total.copy_(_addmm(total, x, y, **scales))


@contextmanager
def summed_in_fp32() -> Iterator[None]:
    """Within this block, a product of fp16 matrices is found in fp32 and then rounded."""
    library = torch.library.Library("aten", "IMPL")
    for name, product in {"mm": _mm, "addmm": _addmm, "addmm_": _addmm_}.items():
        library.impl(name, product, "CPU")
    try:
        yield
    finally:
        library._destroy()
