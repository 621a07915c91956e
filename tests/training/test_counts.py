"""What makes a GPU step quick, as counts: few launches, and few idle lanes."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

import fastnerf
from fastnerf.core.backend import Backend
from fastnerf.core.cameras import Lens
from fastnerf.core.space import Space
from fastnerf.runs.tensors import section
from fastnerf.scenes import Split
from fastnerf.training.loop import Trainer
from fastnerf_kernels import hardware
from fastnerf_kernels.nerf.render_torch import Samples
from tests.training.test_step import trainer

SPACES = Space(), Space("forward", centre=(0, 0, 5)), Space("unbounded", lower=(-3, -3, -3), upper=(3, 3, 3))


@pytest.mark.parametrize(
    ("space", "settings", "most"),
    [
        *((space, {"batch_rays": 4096}, 50) for space in SPACES),
        (Space(), {"method": "diver64", "grid": 8}, 40),
    ],
)
def test_a_step_takes_few_launches(device, monkeypatch, space, settings, most):
    scene = fastnerf.load_scene(None, fastnerf.Config(downscale=40, train_views=2))
    views = [replace(view, lens=Lens(k1=0.1)) for view in scene.splits["train"].views]
    scene, launches = replace(scene, space=space, splits={"train": Split(views, 40)}), []
    training = trainer(
        scene, Backend(device, torch.float16, fused=True), **{"steps": 99, "batch_rays": 8} | settings
    )

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            on_host = args and args[0] is training.optimizer.descent.age
            if not (func.is_view or "empty" in func.name() or on_host):
                launches.append(func.name())
            return func(*args, **kwargs or {})

    kernels = pytest.importorskip("triton").runtime.KernelInterface
    monkeypatch.setattr(kernels, "__getitem__", lambda kernel, grid: lambda *_, **__: launches.append(kernel))
    steps, training.step = training.train(), 2
    next(steps)  # draws sixteen batches
    training.optimizer.descent.age.fill_(101)  # no roots are due
    launches.clear()
    with Counting():
        next(steps)
    assert 20 < len(launches) <= most, launches


def test_three_lanes_in_four_hold_a_sample_that_light_reaches(data, device, monkeypatch):
    """In a training batch from `lego_run`, with as many rays to a multiprocessor as an H100 has."""
    from fastnerf_kernels.nerf import forward_triton, packing_triton

    processors = hardware.properties(device)[1] if device.type == "cuda" else 16
    monkeypatch.setattr(hardware, "properties", lambda device: (90, processors))
    run, saved = fastnerf.load(data / "lego_run", "cpu"), load_file(data / "lego_run/resume.safetensors")
    run.model.restore(section(saved, "model"))
    batches = Trainer(run.model, fastnerf.load_scene(data / "nerf_synthetic/lego", run.config)).batches
    batches.cdf.copy_(saved["batches.cdf"])
    batches.size = 4096 * processors // 132
    samples = run.model.occupancy.march(*batches.draw()[:2])
    samples = Samples(*(x.to(device) for x in samples[:-1]))
    field, options = run.model.to(device).network.field(), run.model.options._replace(dtype=torch.float16)
    kept = forward_triton.forward(field, packing_triton.pack(field), samples, options, save=False)[1]
    assert 15 < kept.reached.float().mean() < 18
    assert kept.reached.sum() / kept.lanes.sum() >= 0.75
