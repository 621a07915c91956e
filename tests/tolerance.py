"""The one policy for comparing a kernel with its definition."""

import torch

MULTIPLE = 4  # same precision, other rounding points and order of summation


def errors(value, exact):
    """Worst error relative to the largest exact value, and RMS error relative to their RMS."""
    difference, exact = (value.double() - exact).detach(), exact.detach()
    worst = difference.abs().max() / exact.abs().max().clamp(min=1e-300)
    return float(worst), float(difference.norm() / exact.norm().clamp(min=1e-300))


def assert_close(fused, plain, exact, name="", floor=1e-6):
    """`fused` may err by a few times what PyTorch itself loses (`plain`) against float64 (`exact`)."""
    assert fused.shape == exact.shape, name
    assert exact.dtype == torch.float64, name
    if exact.numel():
        for error, allowed in zip(errors(fused, exact), errors(plain, exact)):
            assert error <= MULTIPLE * max(allowed, floor), f"{name}: {error:.2e}, PyTorch {allowed:.2e}"
        assert MULTIPLE * errors(plain, exact)[1] < 1, f"{name}: so loose that zeros would pass"
