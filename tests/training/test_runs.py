"""A run is safe: it resumes exactly, survives moves and kills, and is never lost or replaced unasked."""

import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import imageio.v3 as iio
import pytest
import safetensors.torch
import torch

import fastnerf
from fastnerf import UserError
from fastnerf.cli import main
from fastnerf.core.backend import Backend
from fastnerf.models.nerf import FastNerf
from fastnerf.runs import format as runs
from fastnerf.scenes import sfm
from fastnerf.training import records

FAST = {"batch_rays": 32, "device": "cpu"}
PAPER = FAST | {"recipe": "paper", "coarse_samples": 6, "fine_samples": 4}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def assert_same_state(a, b):
    first, second = (runs.read_tensors(folder / runs.RESUME)[0] for folder in (a, b))
    assert first.keys() == second.keys()
    for name in first:
        assert torch.equal(first[name], second[name]), name


@pytest.mark.parametrize(
    ("settings", "steps", "stop", "number", "raised"),
    [
        (PAPER, 20, 10, signal.SIGTERM, SystemExit),
        (FAST, 3, 1, getattr(signal, "SIGHUP", signal.SIGTERM), SystemExit),
        (FAST | {"space": "unbounded"}, 50, 35, signal.SIGINT, KeyboardInterrupt),  # a refresh on each side
    ],
)
def test_resuming_gives_the_same_model(scene, tmp_path, interrupt, settings, steps, stop, number, raised):
    fastnerf.fit(scene, tmp_path / "whole", steps=steps, **settings)
    interrupt(stop, number)
    with pytest.raises(raised):
        fastnerf.fit(scene, tmp_path / "parts", steps=steps, **settings)
    assert fastnerf.load(tmp_path / "parts").step == stop
    assert not runs.read_tensors(tmp_path / "parts" / runs.MODEL)[1].finished
    assert fastnerf.fit(scene, tmp_path / "parts", steps=steps, resume=True, **settings).step == steps
    assert_same_state(tmp_path / "whole", tmp_path / "parts")


def test_resuming_after_kill_9(scene, tmp_path):
    out = tmp_path / "run"
    code = (
        "from fastnerf import cli; from fastnerf.training import records as r; r.SAVE_SECONDS = 0; cli.main()"
    )
    arguments = ["fit", str(scene), "--out", str(out), "--batch-rays", "32", "--device", "cpu", "--resume"]
    with subprocess.Popen([sys.executable, "-c", code, *arguments, "--steps", "9999"]) as process:
        try:
            while not ((out / runs.MODEL).exists() and any(out.glob(".partial-*"))):  # inside a later save
                assert process.poll() is None
                time.sleep(0.001)
            with pytest.raises(UserError, match="Another fit is running"):
                fastnerf.fit(scene, out, resume=True, **FAST)
        finally:
            process.kill()
    step = fastnerf.load(out).step
    with (out / runs.LOG).open("a") as log:
        log.write('{"step": 5000, "seconds": 1}\n\0\0\n{"step": 50')
    main([*arguments, "--steps", str(step + 3)])
    steps = [json.loads(line)["step"] for line in (out / runs.LOG).read_text().splitlines()]
    assert steps == sorted(set(steps)) and steps[-1] == step + 3
    assert not any(out.glob(".partial-*"))


def test_resume_starts_afresh_if_nothing_was_saved(scene, run, trained):
    (run / runs.MODEL).unlink()
    (run / runs.RESUME).unlink()
    with pytest.raises(UserError, match="--resume"):
        fastnerf.load(run)
    fastnerf.fit(scene, run, steps=3, resume=True, **FAST)
    assert_same_state(run, trained)


def test_resuming_with_other_settings_names_them(scene, run):
    before = contents(run)
    with pytest.raises(UserError, match=r"--seed is 3 here but was 0; --pos-freqs is 4 here but was 10"):
        fastnerf.fit(scene, run, resume=True, pos_freqs=4, seed=3, **FAST)
    assert contents(run) == before


def test_resuming_on_another_scene_is_refused(run, tmp_path):
    from fastnerf.scenes.builtin import write_blender

    write_blender(tmp_path / "other", 16, 5)
    with pytest.raises(UserError, match="Cannot resume"):
        fastnerf.fit(tmp_path / "other", run, resume=True, **FAST)


def test_nothing_is_overwritten_unasked(scene, run, tmp_path):
    (run / "notes.txt").write_text("mine")
    before = contents(run)
    with pytest.raises(UserError, match="already holds a run"):
        fastnerf.fit(scene, run, steps=1, **FAST)
    with pytest.raises(UserError):
        fastnerf.fit(tmp_path / "missing", run, steps=1, overwrite=True, **FAST)
    assert contents(run) == before
    assert fastnerf.fit(scene, run, steps=1, overwrite=True, **FAST).step == 1
    assert (run / "notes.txt").read_text() == "mine"
    (run / runs.MANIFEST).unlink()
    with pytest.raises(UserError, match="not an empty folder"):
        fastnerf.fit(scene, run, steps=1, overwrite=True, **FAST)


def test_default_folders_are_fresh_and_resume_takes_the_last(scene, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError):
        fastnerf.fit("toy", steps=1, **FAST)
    folders = [fastnerf.fit(scene, steps=1, resume=resume, **FAST).folder for resume in (False, False, True)]
    assert folders == [Path("runs/toy"), Path("runs/toy-2"), Path("runs/toy-2")]


def test_a_moved_run_renders_without_its_scene(scene, tmp_path):
    copy = shutil.copytree(scene, tmp_path / "scene")
    run = fastnerf.fit(copy, tmp_path / "a", steps=2, **FAST)
    shutil.rmtree(copy)
    moved = fastnerf.load(shutil.move(tmp_path / "a", tmp_path / "b"), "cpu")
    assert torch.equal(
        moved.render_view(moved.cameras["test"], 0).rgb, run.render_view(run.cameras["test"], 0).rgb
    )
    assert {path.suffix for path in moved.folder.iterdir()} <= {".json", ".jsonl", ".safetensors", ".png", ""}


@pytest.mark.parametrize("name", [runs.MANIFEST, runs.CAMERAS, runs.MODEL])
def test_a_damaged_file_is_named(run, name):
    (run / name).write_bytes((run / name).read_bytes()[:100])
    with pytest.raises(UserError, match=f"{name} is damaged"):
        fastnerf.load(run)


def test_a_newer_format_is_refused(run):
    (run / runs.MANIFEST).write_text('{"format": 99}')
    with pytest.raises(UserError, match="format 99"):
        fastnerf.load(run)


@pytest.mark.parametrize("how", [{"resume": True}, {"overwrite": True, "pos_freqs": 2}])
def test_a_full_disk_keeps_the_last_save(scene, run, monkeypatch, how):
    def full(tensors, path, metadata):
        if path.name == runs.MODEL:
            raise safetensors.SafetensorError("No space left on device")
        save(tensors, path, metadata)

    before, save = contents(run), safetensors.torch.save_file
    monkeypatch.setattr(safetensors.torch, "save_file", full)
    with pytest.raises(UserError, match="No space left"):
        fastnerf.fit(scene, run, steps=5, **how, **FAST)
    assert contents(run) == before


def test_a_diverged_model_never_replaces_a_good_one(scene, run, monkeypatch):
    before = (run / runs.MODEL).read_bytes()
    monkeypatch.setattr(
        FastNerf, "maintain", lambda self, *_: self.network.biases["0"].data.fill_(torch.nan) is None
    )
    with pytest.raises(UserError, match="diverged"):
        fastnerf.fit(scene, run, steps=5, resume=True, **FAST)
    assert (run / runs.MODEL).read_bytes() == before


def test_held_out_pixels_never_reach_the_model_and_the_scene_is_not_written(scene, trained, tmp_path):
    copy = shutil.copytree(scene, tmp_path / "scene")
    for path in [*copy.glob("test/*.png"), *copy.glob("val/*.png")]:
        iio.imwrite(path, torch.tensor([255, 0, 255, 255]).byte().expand(16, 16, 4).numpy())
    before = {path: path.stat().st_mtime_ns for path in copy.rglob("*")}
    assert_same_state(fastnerf.fit(copy, tmp_path / "run", steps=3, **FAST).folder, trained)
    with pytest.raises(UserError, match="into the scene"):
        fastnerf.fit(copy, copy / "run", steps=1, **FAST)
    assert {path: path.stat().st_mtime_ns for path in copy.rglob("*")} == before


def test_too_little_memory_names_a_downscale_that_fits(scene, tmp_path, monkeypatch):
    monkeypatch.setattr(FastNerf, "memory", lambda *_: 1000)
    monkeypatch.setattr(Backend, "host_memory", staticmethod(lambda: 2000))
    with pytest.raises(UserError, match="--downscale 3"):
        fastnerf.fit(scene, tmp_path / "run", steps=1, **FAST)
    assert not (tmp_path / "run").exists()
    assert fastnerf.fit(scene, tmp_path / "run", steps=1, downscale=3, **FAST).step == 1


def test_saves_follow_the_clock_and_tensorboard_gets_curves_and_previews(scene, tmp_path, monkeypatch):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    monkeypatch.setattr(records, "SAVE_SECONDS", 0)
    run = fastnerf.fit(scene, tmp_path / "run", steps=3, tensorboard=True, **FAST)
    board = events.EventAccumulator(str(run.folder / runs.TENSORBOARD)).Reload()
    assert [event.step for event in board.Scalars("train/psnr")] == [1, 2, 3]
    assert {event.step for event in board.Images("preview")} == {1, 2, 3}


def test_photos_are_posed_once_and_only_those_photos_resume(scene, tmp_path, monkeypatch):
    posed, photos = [], shutil.copytree(scene / "train", tmp_path / "photos")
    monkeypatch.setattr(
        sfm, "estimate_poses", lambda source, out, masks: posed.append(shutil.copytree(scene, out))
    )
    fastnerf.fit(photos, tmp_path / "run", steps=1, **FAST)
    fastnerf.fit(photos, tmp_path / "run", steps=1, overwrite=True, **FAST)
    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    assert fastnerf.evaluate(fastnerf.fit(photos, moved, steps=2, resume=True, **FAST)).views == 1
    assert len(posed) == 1
    (photos / "r_0.png").unlink()
    with pytest.raises(UserError, match="it lacks r_0"):
        fastnerf.fit(photos, moved, steps=3, resume=True, **FAST)


def test_a_tilde_means_the_home_folder(scene, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    fastnerf.fit(scene, "~/run", steps=1, **FAST)
    fastnerf.render(fastnerf.load("~/run"), "~/a.png")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.png", "run"]


def test_ablation_rows_share_one_budget(scene, tmp_path):
    fastnerf.ablate(scene, tmp_path, {"seed": [0]}, steps=2, **FAST)
    with pytest.raises(UserError, match="another budget"):
        fastnerf.ablate(scene, tmp_path, {"seed": [1, 0]}, steps=1, **FAST)
    assert not (tmp_path / "seed-1").exists()
