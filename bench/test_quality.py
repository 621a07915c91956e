"""Time to quality on Lego, or else the built-in scene: `pytest bench -m quality`."""

import time
from dataclasses import replace
from statistics import fmean

import pytest
import torch

from bench.machine import peak_memory, synchronize
from bench.nerfacc_recipe import NerfaccRecipe
from fastnerf import load_scene
from fastnerf.config import Config
from fastnerf.core.cameras import evenly_spaced
from fastnerf.models.select import model_class
from fastnerf.outputs.evaluation import compare
from fastnerf.outputs.metrics import psnr
from fastnerf.runs.check import checked
from fastnerf.runs.run import Run
from fastnerf.training.loop import Trainer

# Shares of the budget at which the clock stops for scoring.
MARKS = 0.03, 0.06, 0.12, 0.25, 0.4, 0.6, 0.8, 1


def score(run, split, views):
    return fmean(psnr(*compare(run, split, index)) for index in evenly_spaced(len(split), views))


def holes(run, split, views):
    """The share of the object's pixels that are drawn nearly clear, as a pruned thin part's would be."""
    opacities = [
        run.render_view(split.cameras, index).opacity[split.image(index)[..., 3] > 0.5]
        for index in evenly_spaced(len(split), views)
    ]
    return float((torch.cat(opacities) < 0.1).float().mean())


@pytest.mark.quality
@pytest.mark.parametrize("name", ["nerf", "diver64", "diver32", "nerfacc_recipe"])
def test_time_to_quality(benchmark, request, backend, data, tiny, name):
    rival = name == "nerfacc_recipe"
    if rival and not (backend.gpu or tiny):
        pytest.skip("its settings are for a GPU")
    option = request.config.getoption
    config = Config(
        method="nerf" if rival else name,
        seconds=option("--seconds"),
        steps=option("--steps"),
        downscale=option("--downscale") or (40 if tiny else 1 if backend.gpu else 4),
        batch_rays=64 if rival else option("--batch-rays"),
    )
    kind, backend = (
        (NerfaccRecipe, replace(backend, fused=False)) if rival else (model_class(config), backend)
    )
    torch.manual_seed(0)

    start = time.perf_counter()
    scene = load_scene(data and data / "nerf_synthetic/lego", config)
    cameras, checking = scene.splits["train"].cameras, time.perf_counter()
    backend = checked(backend, config, scene.space, cameras)
    compile_seconds = time.perf_counter() - checking
    config = kind.complete(config, scene.space, backend, int(cameras.sizes.max()))
    trainer = Trainer(kind(config, scene.space, backend).to(backend.device), scene)
    if rival:
        trainer.model.attach(trainer.batches)
    synchronize()
    loaded = time.perf_counter()
    run, curve, test = Run(trainer.model, {}, None, None), [], scene.splits["test"]

    def train():
        for mark in MARKS:
            for _ in trainer.train():
                if trainer.progress >= mark:
                    break
            if mark == 1:
                trainer.finish()
            curve.append(
                {"seconds": trainer.seconds, "step": trainer.step, "psnr": score(run, test, 1 if tiny else 3)}
            )
            print(curve[-1], flush=True)  # with `-s`, a long run shows how it goes

    benchmark.group = "time to quality (these times include scoring)"
    with peak_memory() as peak:
        benchmark.pedantic(train, rounds=1)
    views = 1 if tiny else min(len(test), 25)
    benchmark.extra_info.update(
        label="nerfacc's settings on our PyTorch path" if rival else name,
        scene=scene.describe().splitlines()[0],
        backend=str(trainer.model.backend),
        load_seconds=loaded - start - compile_seconds,
        compile_seconds=compile_seconds,
        train_seconds=trainer.seconds,
        steps=trainer.step,
        skipped_steps=int(trainer.optimizer.skipped),
        test_psnr=score(run, test, views),
        test_views=views,
        train_psnr=score(run, scene.splits["train"], min(views, 5)),
        holes=holes(run, test, min(views, 5)),
        model_bytes=sum(tensor.nbytes for tensor in trainer.model.export().values()),
        peak_bytes=peak.bytes,
        curve=curve,
    )
