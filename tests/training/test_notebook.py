"""`fit` as a notebook uses it."""

import json
import threading
from contextlib import nullcontext

import numpy as np
import pytest
import torch

import fastnerf
from fastnerf import UserError
from fastnerf.cli import main
from fastnerf.runs import format as runs
from fastnerf.runs import tensors
from fastnerf.training import records
from tests.training.test_runs import FAST, PAPER, assert_same_state


def arrays(scene, scale=1.0):
    split = fastnerf.load_scene(scene).splits["train"]
    images = torch.stack([split.image(i)[..., :3] for i in range(len(split))])
    return fastnerf.scene_from_arrays(scale * images, split.cameras.poses, split.cameras.intrinsics, test=[1])


def test_a_loaded_scene_trains_as_its_path_does(scene, tmp_path):
    fastnerf.fit(scene, tmp_path / "path", steps=2, background="black", train_views=3, downscale=2, **FAST)
    loaded = fastnerf.load_scene(scene, fastnerf.Config(background="black"))
    fastnerf.fit(loaded, tmp_path / "scene", steps=2, train_views=3, downscale=2, **FAST)
    assert_same_state(tmp_path / "path", tmp_path / "scene")
    assert fastnerf.evaluate(fastnerf.load(tmp_path / "scene")).views


def test_a_scene_from_arrays_trains_resumes_and_scores(scene, tmp_path):
    fastnerf.fit(arrays(scene), tmp_path, steps=1, **FAST)
    score = fastnerf.evaluate(fastnerf.fit(arrays(scene), tmp_path, steps=2, resume=True, **FAST)).psnr
    assert fastnerf.evaluate(fastnerf.load(tmp_path, "cpu"), scene=arrays(scene)).psnr == score
    with pytest.raises(UserError, match="in memory"):
        fastnerf.evaluate(fastnerf.load(tmp_path))
    with pytest.raises(UserError, match="in memory"):
        fastnerf.fit(None, tmp_path, resume=True)
    with pytest.raises(UserError, match="other images"):
        fastnerf.fit(arrays(scene, 0.5), tmp_path, steps=3, resume=True, **FAST)


def test_numpy_numbers_are_settings(scene, tmp_path):
    plain = {
        "steps": 1,
        "seconds": 64.0,
        "view_dirs": False,
        "box": (-1, -1, -1, 1, 1, 1),
        "train_indices": (4, 0),
    }
    fastnerf.fit(scene, tmp_path, **{name: np.array(x)[()] for name, x in plain.items()}, **FAST)
    config = fastnerf.load(tmp_path).config
    assert {name: getattr(config, name) for name in plain} == plain
    for bad in ({"steps": 1.5}, {"steps": "3"}, {"seed": None}, {"box": 1}, {"view_dirs": "no"}):
        with pytest.raises(UserError, match="--" + next(iter(bad))[:3]):
            fastnerf.Config(**bad)


def test_views_by_index(scene, tmp_path):
    main(
        [
            "fit",
            str(scene),
            "--out",
            str(tmp_path),
            "--steps",
            "1",
            "--batch-rays",
            "8",
            "--train-indices",
            "4",
            "1",
        ]
    )
    poses = fastnerf.load_scene(scene).splits["train"].cameras.poses
    assert torch.equal(fastnerf.load(tmp_path).cameras["train"].poses, poses[[4, 1]])
    for bad in ([6], [-1], [1, 1], []):
        with pytest.raises(UserError, match="--train-indices"):
            fastnerf.fit(scene, tmp_path / "bad", train_indices=bad)


@pytest.mark.parametrize(
    ("settings", "usual"), [(FAST, 5e-3), (PAPER, 5e-4), (FAST | {"method": "diver32", "grid": 8}, 7e-3)]
)
def test_the_learning_rate_scales_the_first_step(scene, tmp_path, settings, usual):
    def first_step(rate):
        seen = []

        def note(run):
            seen.append(torch.nn.utils.parameters_to_vector(run.model.parameters()).detach().clone())
            return nullcontext()  # as a callback's result, it is true

        options = {"steps": 9, "learning_rate": rate, "watch": note, "callback": note}
        fastnerf.fit(scene, tmp_path / str(rate), **options, **settings)
        return seen[1] - seen[0]

    torch.testing.assert_close(first_step(3 * usual), 3 * first_step(None), rtol=0.01, atol=1e-6)


def test_a_callback_sees_validation_and_stops_a_run_that_can_resume(scene, tmp_path, monkeypatch):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    whole = fastnerf.fit(scene, tmp_path / "whole", steps=8, **PAPER)
    monkeypatch.setattr(records, "VALIDATION_STEPS", 3)
    out, options = tmp_path / "parts", PAPER | {"steps": 8, "tensorboard": True}
    assert fastnerf.fit(scene, out, callback=lambda run: "val_psnr" in run.metrics, **options).step == 3
    assert (out / runs.PREVIEW).exists() and tensors.read_position(out / runs.MODEL).finished
    fastnerf.fit(scene, out, resume=True, **options)
    assert_same_state(whole.folder, out)
    lines = map(json.loads, (out / runs.LOG).read_text().splitlines())
    curve = {line["step"]: line["val_psnr"] for line in lines if "val_psnr" in line}
    board = events.EventAccumulator(str(out / runs.TENSORBOARD)).Reload()
    assert list(curve) == [event.step for event in board.Scalars("val/psnr")] == [3, 6, 8]
    assert curve[8] == pytest.approx(fastnerf.evaluate(whole, split="val").psnr, abs=1)


def test_the_manifest_says_what_trained_each_step(scene, tmp_path):
    for steps, precision in [(1, "fp32"), (2, "fp32"), (3, "bf16")]:
        fastnerf.fit(scene, tmp_path, steps=steps, precision=precision, resume=True, **FAST)
    history = json.loads((tmp_path / runs.MANIFEST).read_bytes())["history"]
    assert [(x["from_step"], x["precision"], x["kernels"]) for x in history] == [
        (0, "fp32", False),
        (2, "bf16", False),
    ]
    assert history[0]["device"].startswith("CPU") and history[0]["fastnerf"] == fastnerf.core.version.VERSION


def test_training_goes_on_during_a_write_without_changing_it(scene, tmp_path, monkeypatch):
    later, weights, written, save = threading.Event(), {}, {}, tensors.save

    def slow(path, content, position):
        if path.name == runs.MODEL:
            assert later.wait(60)
            written[position.step] = content["network.weights.0"].clone()
        save(path, content, position)

    def callback(run):
        weights[run.step] = run.model.state_dict()["network.weights.0"].clone()
        records.SAVE_SECONDS = 100
        if run.step == 2:
            later.set()

    monkeypatch.setattr(tensors, "save", slow)
    monkeypatch.setattr(records, "SAVE_SECONDS", 0)
    fastnerf.fit(scene, tmp_path, steps=3, callback=callback, **FAST)
    assert torch.equal(written[1], weights[1]) and not torch.equal(weights[1], weights[2])
