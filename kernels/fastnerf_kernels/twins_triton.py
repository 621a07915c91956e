"""Each definition, and the twin that does its work in Triton."""

from collections.abc import Callable

from fastnerf_kernels import frame_torch, frame_triton, loss_torch, loss_triton, optim_torch, optim_triton
from fastnerf_kernels.diver import pack_torch, pack_triton, voxels_torch, voxels_triton
from fastnerf_kernels.nerf import (
    occupancy_torch,
    occupancy_triton,
    penalty_torch,
    penalty_triton,
    render_torch,
    render_triton,
)

TWINS: dict[Callable, Callable] = {
    optim_torch.Descent: optim_triton.Descent,
    loss_torch.pixel_loss: loss_triton.pixel_loss,
    render_torch.render: render_triton.render,
    occupancy_torch.march: occupancy_triton.march,
    occupancy_torch.observe_: occupancy_triton.observe_,
    penalty_torch.penalty: penalty_triton.penalty,
    occupancy_torch.refresh_: occupancy_triton.refresh_,
    voxels_torch.march: voxels_triton.march,
    voxels_torch.hits: voxels_triton.hits,
    voxels_torch.draw: voxels_triton.draw,
    pack_torch.pack: pack_triton.pack,
    frame_torch.pinhole_rays: frame_triton.pinhole_rays,
    frame_torch.paint_: frame_triton.paint_,
}
