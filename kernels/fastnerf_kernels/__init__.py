"""Triton kernels and their PyTorch definitions, over tensors and numbers only.

An operation `f` is defined in `NAME_torch.py`, which never imports Triton, and has a twin with the same
signature in `NAME_triton.py`. `twins_triton.py` pairs them.

Notation: R rays, S samples a ray, N points. A sample lies at `origin + t * direction`; `delta` is the length
of its interval, `sigma` its density, `tau = sigma * delta` its optical depth. `d_x` is the gradient of `x`.
"""
