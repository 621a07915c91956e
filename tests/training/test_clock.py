"""Only training spends the budget. Time here is pretended."""

from types import SimpleNamespace

import pytest
import torch

import fastnerf
from fastnerf.core.backend import Backend
from fastnerf.training import checkpoint, clock, records
from fastnerf.training.loop import Trainer


@pytest.fixture
def now(monkeypatch):
    """Each step takes a quarter of a second."""
    now = SimpleNamespace(passed=0.0, worked=0.0, kernels=0, during_third_step=lambda: None)
    now.perf_counter = lambda: now.passed
    now.thread_time = now.process_time = lambda: now.worked
    now.spend = lambda passed, worked: vars(now).update(
        passed=now.passed + passed, worked=now.worked + worked
    )

    def advance(trainer):
        now.spend(0.25, 0.25)
        if trainer.step == 2:
            now.during_third_step()

    monkeypatch.setattr(clock, "time", now)
    monkeypatch.setattr(Trainer, "_advance", advance)
    monkeypatch.setattr(Backend, "kernels_loaded", lambda _: now.kernels)
    return now


def steps_in_two_seconds(scene, out, **options):
    return fastnerf.fit(scene, out, seconds=2, batch_rays=8, device="cpu", **options).step


@pytest.mark.parametrize(
    ("passed", "worked", "kernels", "steps"),
    [(0, 0, 0, 8), (11, 0, 0, 8), (11, 11, 1, 9), (11, 11, 0, 3)],
    ids=["plain", "paused", "compiling", "slow"],
)
def test_a_long_step(scene, tmp_path, now, passed, worked, kernels, steps):
    now.during_third_step = lambda: (now.spend(passed, worked), setattr(now, "kernels", kernels))
    assert steps_in_two_seconds(scene, tmp_path) == steps


def test_saves_are_free(scene, tmp_path, now, monkeypatch):
    monkeypatch.setattr(records, "SAVE_SECONDS", 0.5)
    save = checkpoint.Saver.save
    monkeypatch.setattr(checkpoint.Saver, "save", lambda *a, **k: (now.spend(5, 5), save(*a, **k))[1])
    assert steps_in_two_seconds(scene, tmp_path) == 8 and now.passed > 15


def test_waiting_for_the_viewer_is_free_but_queued_steps_are_not(now, monkeypatch):
    monkeypatch.setattr(Backend, "synchronize", lambda _: now.spend(0.125, 0.125))
    busy = SimpleNamespace(acquire=lambda blocking=True: blocking and now.spend(0.5, 0), release=lambda: None)
    timer = clock.Clock(Backend(torch.device("cpu")))
    with timer.holding(busy):
        now.spend(0.25, 0.25)
    assert timer.read() == 0.375
