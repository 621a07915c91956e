"""Every NeRF kernel compiles for each supported GPU, and fits it."""

import pytest
import torch

from fastnerf_kernels.nerf.layout import Tiling
from fastnerf_kernels.nerf.render_torch import Options
from tests.compiling import SHARED_BYTES, compiled
from tests.models.nerf import inputs

pytest.importorskip("triton")
PRODUCTS = {"render_kernel", "chain_kernel", "weight_gradient_kernel", "refresh_kernel"}
MAX_SPILLS = 1024  # bytes a thread; a trunk that does not fit its registers spills tens of thousands


def launch(tiling, noise=False, **settings):
    from fastnerf_kernels.nerf import occupancy_triton, penalty_triton, render_triton

    field, batch = inputs.network("cpu", **settings).field(), inputs.samples("cpu", 64, 32, noise)
    options, grid, box = Options(torch.float16, tiling=tiling), torch.zeros(8, 8, 8), torch.zeros(2, 3)
    result, number = render_triton.render(field, batch, options), torch.tensor(0.1)
    penalty = penalty_triton.penalty(result.weights, batch.t, result.depth, batch.directions, 0.1, box[0, :2])
    (result.rgb.sum() + result.opacity.sum() + (penalty if noise else 0)).backward()
    occupancy_triton.march(*batch[:2], None, number, grid > 0, box, field.radius, 0.1, 32)
    occupancy_triton.refresh_(grid, torch.arange(64).int(), batch.origins, field, box, 0.1, 0.5, options)


def launches(arch):
    for tiling in Tiling.choices(torch.device("cpu"))[: None if arch in (89, 90) else 1]:
        launch(tiling, smooth=True)


def extremes(arch):
    tiling = Tiling.choices(torch.device("cpu"))[1]
    launch(tiling, noise=True, pos_freqs=15, dir_freqs=6, smooth=True, kind="unbounded")
    launch(tiling, pos_freqs=0, view_dirs=False)


@pytest.mark.parametrize(("function", "arch"), [*((launches, arch) for arch in SHARED_BYTES), (extremes, 90)])
def test_kernels_fit(function, arch):
    kernels = compiled(function, arch)
    assert {k.name for k in kernels} > PRODUCTS
    for kernel in kernels:
        assert kernel.shared <= SHARED_BYTES[arch], kernel
        assert kernel.spills <= MAX_SPILLS, kernel
        if kernel.name in PRODUCTS:
            assert kernel.mma == {90: "HGMMA", 100: "UTCMMA"}.get(arch, "HMMA"), kernel
            assert kernel.async_copies and not kernel.serialised, kernel
    if (function, arch) == (launches, 90):  # only two kernels of each ring
        assert sum(kernel.register_operands for kernel in kernels) == 4
