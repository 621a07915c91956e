"""The kernel check finds each kind of fault, survives a crash, and is paid for once."""

import logging
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import fastnerf
from fastnerf.config import Config
from fastnerf.core import backend as backends
from fastnerf.core.backend import Backend
from fastnerf.core.space import Space
from fastnerf.models.nerf import recipes
from fastnerf.models.select import model_class
from fastnerf.runs import check
from fastnerf.runs.check import Job, Verdict
from fastnerf.training import trial
from fastnerf.training.loop import Trainer
from fastnerf_kernels.loss_torch import pixel_loss
from fastnerf_kernels.nerf import occupancy_torch

NERF, DIVER = {}, {"method": "diver32"}
CARD = Backend(torch.device("cuda:0"), torch.float16, fused=True)


@pytest.fixture
def definitions_as_kernels(monkeypatch):
    """The faults below are planted in the definitions, which a CPU runs quickly in fp32."""
    monkeypatch.setattr(Backend, "op", lambda self, definition: definition)
    monkeypatch.setattr(trial, "Backend", lambda device, dtype=None, **rest: Backend(device, **rest))
    monkeypatch.setattr(trial, "RAYS_PER_PROCESSOR", 16)
    monkeypatch.setattr(trial, "SIDE", 8)
    monkeypatch.setattr(trial, "GRID", 8)


def attempt(settings, space="bounded", **rest):
    return trial.attempt(Job(settings, space, space == "unbounded", "cpu", **rest))


@pytest.mark.parametrize(
    ("settings", "space", "stages"),
    [
        (NERF, "unbounded", 1),
        ({"recipe": "paper", "coarse_samples": 4, "fine_samples": 2}, "forward", 1),
        (DIVER, "bounded", 3),
        (DIVER, "unbounded", 3),
    ],
)
def test_right_kernels_pass_in_every_stage(definitions_as_kernels, settings, space, stages):
    verdict = attempt(settings, space, timed=True)
    assert verdict.outcome == "passed" and verdict.seconds > 0, verdict
    assert any(line.startswith(f"stage {stages} gradient") for line in verdict.figures)


def test_density_noise_is_the_same_however_far_the_kernels_pad_a_ray(definitions_as_kernels, monkeypatch):
    def padded(*arguments):
        t, *rest = occupancy_torch.march(*arguments)
        return torch.nn.functional.pad(t, (0, 9)), *rest

    monkeypatch.setattr(
        Backend, "op", lambda self, f: padded if self.fused and f is occupancy_torch.march else f
    )
    monkeypatch.setattr(
        recipes, "fast", lambda *given, fast=recipes.fast: replace(fast(*given), density_noise=1)
    )
    assert attempt(NERF, "forward").outcome == "passed"


def test_one_wrong_gradient_fails_however_small_its_parameter(definitions_as_kernels, monkeypatch):
    loss, names = Trainer.loss, []

    def faulty(self, batch):
        if self.model.backend.fused:
            sized = [(x.numel(), name, x) for name, x in self.model.named_parameters() if x.numel() > 16]
            _, name, parameter = min(sized)
            names.append(name)
            parameter.register_hook(lambda gradient: 0.7 * gradient)
        return loss(self, batch)

    monkeypatch.setattr(Trainer, "loss", faulty)
    verdict = attempt(NERF)
    assert verdict.outcome == "failed" and names[0] in verdict.reason


@pytest.mark.parametrize(("settings", "space"), [(NERF, "forward"), (NERF, "bounded"), (DIVER, "unbounded")])
def test_a_wrong_gradient_of_depth_fails(definitions_as_kernels, monkeypatch, settings, space):
    def faulty(rgb, depth, *rest):
        return pixel_loss(rgb, torch.lerp(depth, depth.detach(), 0.3), *rest)

    monkeypatch.setattr(Backend, "op", lambda self, f: faulty if self.fused and f is pixel_loss else f)
    assert "the loss with depths" in attempt(settings, space).reason


def test_wrong_pixels_for_the_last_rays_fail(definitions_as_kernels, monkeypatch):
    kind = model_class(Config())
    render = kind.render

    def faulty(self, rays):
        pixels = render(self, rays)
        if self.backend.fused:
            pixels.rgb[-8:] = 0
        return pixels

    monkeypatch.setattr(kind, "render", faulty)
    assert "pixels" in attempt(NERF).reason


def test_wrong_upkeep_in_a_later_stage_fails(definitions_as_kernels, monkeypatch):
    maintain = Trainer._maintain

    def faulty(self, progress):
        maintain(self, progress)
        if self.model.backend.fused and self.step > trial.LEAP + 8:
            max(self.model.parameters(), key=torch.numel).data.mul_(0.5)

    monkeypatch.setattr(Trainer, "_maintain", faulty)
    verdict = attempt(DIVER)
    assert "step on" in verdict.reason and not verdict.figures[-1].startswith("stage 1")


def test_children_that_crash_or_raise_give_verdicts(tmp_path, monkeypatch):
    (tmp_path / "unlucky.py").write_text(
        """
import ctypes, resource, sys
from fastnerf.training import trial

class Unlucky:
    def __init__(self, job):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if job.tiling:
            ctypes.string_at(0)
        raise RuntimeError("CUDA out of memory.\\nMore")

trial.Trial = Unlucky
trial.main(*sys.argv[1:])
"""
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(check, "CHILD", "unlucky")
    short, crashed = check.run_children([Job({}, "bounded", False, "cpu", x) for x in [(), (1,)]])
    assert (short.outcome, short.reason) == ("interrupted", "RuntimeError: CUDA out of memory.")
    assert crashed.outcome == "failed" and "Segmentation" in crashed.reason


@pytest.fixture
def card(tmp_path, monkeypatch, caplog):
    """A card whose verdicts the test dictates, by tiling."""
    pytest.importorskip("triton")
    card = SimpleNamespace(name="A", major=9, minor=0, multi_processor_count=2, verdicts={}, jobs=[])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: card.name)
    monkeypatch.setattr(model_class(Config()), "tilings", lambda _: list(card.verdicts))
    monkeypatch.setattr(logging.getLogger("fastnerf"), "handlers", [])
    caplog.set_level(logging.WARNING, "fastnerf")

    def run_children(jobs):
        card.jobs += jobs
        return [card.verdicts[job.tiling] for job in jobs]

    monkeypatch.setattr(check, "run_children", run_children)
    return card


def test_the_fastest_right_tiling_wins_and_is_remembered(card, tmp_path):
    card.verdicts = {
        (): Verdict("passed", "", 3.0),
        (1,): Verdict("failed"),
        (2,): Verdict("passed", "", 2.0),
    }

    def children(config=Config(), space=Space()):  # noqa: B008
        card.jobs = []
        assert check.checked(CARD, config, space, None) == replace(CARD, tiling=(2,))
        return len(card.jobs)

    assert [children(), children(), children(Config(steps=5, seed=1, downscale=2))] == [3, 0, 0]
    assert [children(Config(pos_freqs=4)), children(space=Space("forward"))] == [3, 3]
    card.name = "B"
    assert [children(), children()] == [3, 0]
    for path in tmp_path.rglob("*.json"):
        path.write_text("[{")
    assert children() == 3


@pytest.mark.parametrize(("outcome", "checks"), [("failed", 1), ("interrupted", 2)])
def test_without_a_right_tiling_pytorch_runs_and_one_line_says_why(card, caplog, outcome, checks):
    card.verdicts = {(): Verdict(outcome, "the reason")}
    for _ in range(2):
        assert check.checked(CARD, Config(), Space(), None) == replace(CARD, fused=False)
    assert len(card.jobs) == checks
    assert ["the reason" in line for line in caplog.text.splitlines()] == [True, True]


def test_fit_and_load_build_the_model_on_the_checked_backend(scene, tmp_path, monkeypatch):
    monkeypatch.setattr(backends, "choose", lambda *_: Backend(torch.device("cpu"), fused=True))
    monkeypatch.setattr(check, "_ranked", lambda *_: [])
    assert not fastnerf.fit(scene, tmp_path, steps=1, batch_rays=8).model.backend.fused
    assert not fastnerf.load(tmp_path).model.backend.fused
