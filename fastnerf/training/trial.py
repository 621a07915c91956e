"""The kernel check's child: a few steps on a small scene, through the kernels and through their definitions.

`python -m fastnerf.training.trial JOB RESULT` takes a `Job` as JSON, and writes a `Verdict` to a file.
"""

import json
import os
import re
import signal
import statistics
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor

from fastnerf.config import Config
from fastnerf.core.backend import Backend
from fastnerf.core.cameras import Lens
from fastnerf.core.files import atomic
from fastnerf.core.space import INNER, Space
from fastnerf.models.select import model_class
from fastnerf.runs.check import Job, Verdict
from fastnerf.runs.run import Run
from fastnerf.scenes import Scene, Split, builtin
from fastnerf.scenes.capture import View
from fastnerf.training import checkpoint
from fastnerf.training.batches import Batch
from fastnerf.training.loop import Trainer
from fastnerf_kernels import hardware

Tensors = dict[str, Tensor]

RAYS_PER_PROCESSOR = 64  # several trips round each persistent loop
VIEWS, SIDE, GRID = 4, 32, 32
# Progress follows a clock that all but stands still, so that the step can leap from stage to stage alone.
BUDGET, PROGRESS, LEAP = 1e9, 0.7, 1024
# Five steps warm and capture the graph. The next two are compared, and upkeep is due on them.
WARM_STEPS, COMPARED_STEPS, FIRST_COMPARED = 5, 2, 64
# An error may be this many times PyTorch's own in fp16, or else reach its kind's floor. Errors are norms
# relative to the fp32 result's, so a tensor that is wholly wrong scores about 1. The floors leave room for a
# ReLU that rounding flips in a heavy sample, which has cost a right gradient 0.06.
MULTIPLE = 3
FLOORS = {"pixels": 0.01, "gradient": 0.12, "step": 0.25}
DEPTH_WEIGHT = 0.15  # gives the depths two to four times the colours' gradient
PADDED = 1024  # no backend pads a ray to more samples
FLIPS = 1e-3  # of the paper's pixels: its last interval is endless, so one rounded sign changes a whole pixel
FEW = 16  # so few numbers may all lie near zero by chance
PATIENCE = 300  # seconds after which a child is taken to have hung


class Mismatch(Exception):
    pass


class Trial:
    def __init__(self, job: Job) -> None:
        device = torch.device(job.device)
        self.fused = Backend(device, torch.float16, fused=True, tiling=tuple(job.tiling))
        self.plain, self.exact = Backend(device, torch.float16), Backend(device)
        self.scene = _scene(job.space, job.lens)
        rays = RAYS_PER_PROCESSOR * hardware.properties(device)[1]
        config = Config(**job.settings, seconds=BUDGET, batch_rays=rays)
        config = config if config.method == "nerf" else replace(config, grid=GRID)
        self.config = model_class(config).complete(config, self.scene.space, self.fused, SIDE)
        self.figures: list[str] = []

    def compare(self) -> None:
        """In each stage of training. Raises `Mismatch`."""
        trainer, stage = self._trainer(self.fused), 1
        while True:
            step, state = trainer.step, self._stirred(checkpoint.state(trainer), trainer.step)
            batch = self._trainer(self.exact, state, step).batches.draw()
            backends = self.fused, self.plain, self.exact
            self._judge(stage, *(_outputs(self._trainer(x, state, step), batch) for x in backends))

            trainer = self._trainer(self.fused, state, step)
            _advance(trainer, WARM_STEPS)
            step, state = trainer.step, checkpoint.state(trainer)
            self._judge(
                stage, _change(trainer), *(_change(self._trainer(x, state, step)) for x in backends[1:])
            )
            if not _next_stage(trainer):
                return trainer.finish()
            stage += 1

    def seconds(self) -> float:
        """Of a step, from weights that are the same for every tiling."""
        trainer = self._trainer(self.fused)
        trainer.step = LEAP + 1 - WARM_STEPS
        _advance(trainer, WARM_STEPS)
        rounds, steps = [], 1 + hardware.properties(self.fused.device)[1] // 10
        for _ in range(5):
            trainer.step = LEAP + 1  # no probes fall due, so each round has much the same work
            self.fused.synchronize()
            start = time.perf_counter()
            _advance(trainer, steps)
            self.fused.synchronize()
            rounds.append((time.perf_counter() - start) / steps)
        return statistics.median(rounds)

    def _trainer(
        self, backend: Backend, state: Tensors | None = None, step: int = FIRST_COMPARED - WARM_STEPS
    ) -> Trainer:
        torch.manual_seed(0)
        model = model_class(self.config)(self.config, self.scene.space, backend)
        if state is None:
            trainer = Trainer(model.to(backend.device), self.scene)
        else:
            trainer = checkpoint.resumed(model, self.scene, {name: x.clone() for name, x in state.items()})
        trainer.step, trainer.seconds = step, PROGRESS * BUDGET
        return trainer

    @torch.no_grad()
    def _stirred(self, state: Tensors, step: int) -> Tensors:
        """With noise on the weights. In a new model the signal fades layer by layer, and biases are zero."""
        for seed in range(16):
            trainer = self._trainer(self.exact, state, step)
            torch.manual_seed(seed)
            for group in trainer.model.groups():
                for parameter in group.parameters:
                    # About He's scale for a layer, and about 1 for stored features, which learn fast.
                    noise = max(0.06, 10 * group.rate) * torch.randn(parameter.shape)
                    parameter.add_(noise.to(parameter.device))
            stirred, batch = checkpoint.state(trainer), trainer.batches.draw()
            if all(x.opacity.mean() > 0.2 for x in trainer.model.predict(batch.rays, batch.jitter).passes):
                break  # otherwise a ReLU has hidden the density, and with it everything else
        return stirred

    def _judge(self, stage: int, fused: Tensors, plain: Tensors, exact: Tensors) -> None:
        sizes = {name: float(x.double().square().mean().sqrt()) for name, x in exact.items()}
        wrong = {}
        for name, truth in exact.items():
            kind, size = name.partition(" ")[0], sizes[name]
            if truth.numel() < FEW:
                size = max(size, statistics.median(sizes[x] for x in sizes if x.startswith(kind)))
            spared = FLIPS if kind == "pixels" and self.config.recipe == "paper" else 0
            error, expected = (_error(x[name], truth, size, spared) for x in (fused, plain))
            allowed = max(FLOORS[kind], MULTIPLE * expected if expected < 1 else 1)
            self.figures.append(
                f"stage {stage} {name}: error {error:.4f}, PyTorch's {expected:.4f}, allowed {allowed:.4f}"
            )
            if error > allowed:
                wrong[name] = error
        if wrong:
            name = max(wrong, key=wrong.__getitem__)
            raise Mismatch(f"they differ from their definitions by {wrong[name]:.0%} ({name})")


def _scene(kind: str, lens: bool) -> Scene:
    poses = builtin.poses("test", 64)[:VIEWS]
    intrinsics = builtin.FOCAL * SIDE, builtin.FOCAL * SIDE, SIDE / 2, SIDE / 2
    distortion = Lens(k1=-0.1, p1=0.01) if lens else Lens()
    views = [View("", pose, intrinsics, (SIDE, SIDE), builtin.Traced(pose), distortion) for pose in poses]
    space = Space()
    if kind == "forward":
        right, up, back, centre = map(tuple, poses[1].T.tolist())
        focal = 2 * builtin.FOCAL
        space = Space("forward", centre, (right, up, back), 0.5, (-2, -2, -1), (2, 2, 1), ndc=(focal, focal))
    elif kind == "unbounded":
        space = Space("unbounded", scale=0.5, lower=(-2 * INNER,) * 3, upper=(2 * INNER,) * 3, near=1.0)
    return Scene("trial", "built-in", space, {"train": Split(views, 1)}, has_alpha=kind == "bounded")


def _outputs(trainer: Trainer, batch: Batch) -> Tensors:
    """Pixels and each parameter's gradient, from the present weights."""
    model, found = trainer.model, {}
    model.maintain(trainer.step, trainer.progress, trainer.rays)
    parameters = dict(model.named_parameters())

    def differentiate(label: str, loss: Tensor) -> None:
        scale = model.scale_per_ray * len(batch.jitter)
        gradients = torch.autograd.grad(loss * scale, list(parameters.values()), materialize_grads=True)
        found.update(
            {f"gradient of {label} for {n}": x.to_dense().clone() for n, x in zip(parameters, gradients)}
        )

    pictures = {"render": model.render(batch.rays)}
    pictures["view"] = Run(model, {}, None, None).render_view(trainer.batches.cameras, 0)
    found |= {f"pixels {name} {k}": x.clone() for name, y in pictures.items() for k, x in y._asdict().items()}
    found["pixels bytes"] = Run(model, {}, None, None).render_bytes(trainer.batches.cameras, 0)
    model.backend.generator.manual_seed(0)
    passes, penalty = model.predict(batch.rays, batch.jitter)
    found |= {
        f"pixels pass {index} {name}": x.detach().clone()
        for index, pixels in enumerate(passes)
        for name, x in pixels._asdict().items()
    }
    if isinstance(penalty, Tensor) and penalty.requires_grad and penalty > 0:
        # In the loss it is too small to show. Here it has about the weight of the loss.
        differentiate("the penalty", 0.03 * (penalty / penalty.detach() + 0.1 * passes[-1].rgb.mean()))
    model.backend.generator.manual_seed(0)
    differentiate("the loss", trainer.loss(batch))
    if model.recipe.depth and model.config.depth_prior != "none":  # known depths compile other kernels
        model.backend.generator.manual_seed(0)
        differentiate("the loss with depths", trainer.loss(_with_depths(batch, model.space)))
    return found


def _with_depths(batch: Batch, space: Space) -> Batch:
    """Most rays are to stop where they leave the space, and that outweighs their colours.

    The tolerance is wide, or the rounding of a ray's depth would change its gradient.
    """
    target = space.span(batch.rays)[1].clamp(min=0.1)
    weight = DEPTH_WEIGHT * (torch.arange(len(target), device=target.device) % 4)
    stops = torch.stack([target, 0.2 * target, torch.full_like(target, 0.2), weight], dim=1)
    return batch._replace(targets=batch.targets._replace(stops=stops))


def _noise(like: Tensor) -> Tensor:
    """`torch.randn_like`, but a ray's noise does not depend on how far a backend pads it."""
    width = like.shape[-1]
    wide = torch.randn(*like.shape[:-1], max(width, PADDED), dtype=like.dtype, device=like.device)
    return wide[..., :width].contiguous()


def _advance(trainer: Trainer, steps: int) -> None:
    list(islice(trainer.train(), steps))


def _change(trainer: Trainer) -> Tensors:
    """What the next steps and their upkeep do to the model. Counts and flags are taken as they end."""
    before = {name: x.clone() for name, x in trainer.model.state_dict().items()}
    _advance(trainer, COMPARED_STEPS)
    return {
        f"step on {name}": x - before[name] if x.is_floating_point() and x.numel() > 1 else x.clone()
        for name, x in trainer.model.state_dict().items()
    }


def _next_stage(trainer: Trainer) -> bool:
    """Leap ahead until upkeep replaces the parameters. Says whether it did."""
    before = list(trainer.model.parameters())
    for _ in range(2):  # one leap begins the evidence for a stage's end, and one completes it
        trainer.step += -(trainer.step + 1 + WARM_STEPS) % LEAP
        _advance(trainer, 1)
        if list(map(id, before)) != list(map(id, trainer.model.parameters())):
            return True
    return False


def _error(value: Tensor, truth: Tensor, size: float, spared: float) -> float:
    """Leaves out the worst `spared` share of the numbers, unless one is not finite."""
    squares = (value.double() - truth.double()).square().flatten()
    if spared and squares.isfinite().all():
        squares = squares.sort().values[: len(squares) - int(spared * len(squares))]
    error = squares.mean().sqrt() / max(size, 1e-30)
    return float(error.nan_to_num(torch.inf, torch.inf))


def attempt(job: Job, alone: Callable[[], None] = lambda: None) -> Verdict:
    """`alone` returns once no other child is using the GPU."""
    figures, start = [], time.perf_counter()
    try:
        with Backend(torch.device(job.device)).current():
            trial = Trial(job)
            figures = trial.figures
            with mock.patch("torch.randn_like", _noise):
                trial.compare()
            figures.append(f"compiled and compared in {time.perf_counter() - start:.1f} s")
            if not job.timed:
                return Verdict("passed", figures=figures)
            alone()
            return Verdict("passed", seconds=trial.seconds(), figures=figures)
    except Mismatch as error:
        return Verdict("failed", str(error), figures=figures)
    except Exception as error:  # Triton's compiler and launcher, and CUDA, raise many kinds
        figures += traceback.format_exc().splitlines()
        reason = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        if "busy or unavailable" in str(error):
            return Verdict("busy", reason, figures=figures)
        shortage = re.search("out of memory|can't allocate memory|ALLOC_FAILED", str(error))
        transient = shortage or isinstance(error, MemoryError | OSError | subprocess.CalledProcessError)
        return Verdict("interrupted" if transient else "failed", reason, figures=figures)


def main(job: str, result: str) -> None:
    """Children share a lock while they compile and compare, and hold it alone to be timed."""
    import fcntl  # like Triton, absent on Windows

    with Path(result).with_name("turns").open("a") as turns:

        def wait(kind: int) -> None:
            signal.alarm(0)
            fcntl.flock(turns, kind)
            signal.alarm(PATIENCE)  # unhandled, so it ends the process wherever that is stuck

        wait(fcntl.LOCK_SH)
        verdict = attempt(Job(**json.loads(job)), alone=lambda: wait(fcntl.LOCK_EX))
        with atomic(Path(result)) as partial:
            partial.write_text(json.dumps(asdict(verdict)))
        os._exit(0)  # frees the GPU and the lock together; a ruined context can hang an orderly exit


if __name__ == "__main__":
    main(*sys.argv[1:])
