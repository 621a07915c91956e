import csv
import shutil
from dataclasses import asdict

import numpy as np
import pytest
from PIL import Image

from fastnerf.cli import main
from fastnerf.config import Config
from fastnerf.core.errors import UserError
from fastnerf.outputs import metrics
from fastnerf.runs import format as runs
from fastnerf.training import ablation, defaults
from fastnerf.training.ablation_table import CAPTION, TILE

TINY = {"steps": 2, "batch_rays": 8, "coarse_samples": 4, "fine_samples": 4, "downscale": 2, "device": "cpu"}


def table(folder, name="table.csv"):
    with (folder / name).open(newline="") as file:
        return list(csv.DictReader(file))


def test_the_nine_rows_are_the_papers():
    base = asdict(Config(recipe="paper"))
    keys = ("pos_freqs", "dir_freqs", "view_dirs", "coarse_samples", "fine_samples", "train_views")
    rows = ablation.paper_rows(Config(**base), train_views=100).values()
    assert [tuple((base | row)[key] for key in keys) for row in rows] == [
        (0, 0, False, 256, 0, None),
        (0, 0, True, 64, 128, None),
        (10, 4, False, 64, 128, None),
        (10, 4, True, 256, 0, None),
        (10, 4, True, 64, 128, 25),
        (10, 4, True, 64, 128, 50),
        (5, 2, True, 64, 128, None),
        (15, 6, True, 64, 128, None),
        (10, 4, True, 64, 128, None),
    ]
    assert len([Config(**row) for row in ablation.paper_rows(Config(), 100).values()]) == 8


def test_the_nine_rows_carry_on_after_an_interruption(scene, tmp_path, monkeypatch):
    def interrupted(run, *arguments):
        if run.folder.name.startswith("3"):
            raise KeyboardInterrupt
        return evaluate(run, *arguments)

    evaluate = ablation.evaluate
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ablation, "evaluate", interrupted)
        ablation.ablate(scene, tmp_path, views=1, **TINY)
    seconds = [runs.load(folder).seconds for folder in sorted(tmp_path.iterdir())]
    result = ablation.ablate(scene, tmp_path, views=1, **TINY)
    assert seconds == [row.seconds for row in result.rows[:3]]
    assert [row["steps"] for row in table(tmp_path)] == ["2"] * 9
    assert [row["psnr"] for row in table(tmp_path)] == [f"{row.scores.psnr:.2f}" for row in result.rows]
    assert len(runs.load(tmp_path / "5-views-3").cameras["train"]) == 3
    with Image.open(tmp_path / "sheet.png") as sheet:
        assert sheet.size == (5 * TILE, 2 * (TILE + CAPTION))
    with pytest.raises(UserError, match="--seed"):
        ablation.ablate(scene, tmp_path, views=1, seed=1, **TINY)


def test_a_sweep_from_the_command_line(scene, tmp_path, capsys):
    flags = "--pos-freqs 0 2 --dir-freqs 1 --steps 2 --batch-rays 8 --downscale 4 --views 1"
    main(["ablate", str(scene), "--out", str(tmp_path), *flags.split()])
    assert [row["row"] for row in table(tmp_path)] == ["pos-freqs-0", "pos-freqs-2"]
    config = runs.read_manifest(tmp_path / "pos-freqs-2").config
    assert (config.pos_freqs, config.dir_freqs, config.recipe) == (2, 1, "fast")
    assert f"pos-freqs-2{table(tmp_path)[1]['psnr']:>9}" in capsys.readouterr().out


def test_a_row_is_reused_only_if_every_setting_matches(scene, tmp_path, monkeypatch):
    def ablate(out, *frequencies, **settings):
        return ablation.ablate(scene, out, {"pos_freqs": frequencies}, 1, **TINY | settings).rows

    monkeypatch.chdir(tmp_path)
    first, two_views = tmp_path / "runs/tiny-ablation", ablate(None, 1, 2, train_views=2)
    for other in ({}, {"train_views": 2, "batch_rays": None}, {"train_views": 2, "downscale": None}):
        with pytest.raises(UserError, match="other settings"):
            ablate(first, 3, 2, **other)
    assert not (first / "pos-freqs-3").exists()
    assert ablate(None, 2)[0].config.train_views is None
    assert table(tmp_path / "runs/tiny-ablation-2")[0]["train_views"] == ""

    assert ablate(None, 2, 3, train_views=2)[0].seconds == two_views[1].seconds
    assert [row["pos_freqs"] for row in table(first)] == ["1", "2"]
    assert [row["pos_freqs"] for row in table(first, "table-2.csv")] == ["2", "3"]


def test_every_row_gets_the_default_downscale(scene, tmp_path, monkeypatch):
    monkeypatch.setattr(defaults, "CPU_PIXELS", 64)
    rows = ablation.ablate(scene, tmp_path, {"train_views": [2, 3]}, 1, **TINY | {"downscale": None}).rows
    assert [row.scores.protocol.sizes for row in rows] == [[(8, 8)]] * 2


def test_scenes_and_seeds_give_a_mean_and_a_deviation(scene, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(metrics, "Lpips", lambda _: lambda a, b, mask: float((a != b).float().mean()))
    other = shutil.copytree(scene, tmp_path / "other")
    Image.new("RGB", (16, 16), "red").save(other / "test/r_0.png")
    flags = "--pos-freqs 0 2 --seeds 0 1 --lpips --steps 2 --batch-rays 8 --views 1 --fine-samples 0"
    main(["ablate", str(scene), str(other), "--out", str(tmp_path / "out"), *flags.split()])
    each, summary = table(tmp_path / "out", "runs.csv"), table(tmp_path / "out")
    assert [(row["scene"], row["seed"]) for row in summary] == [("tiny;other", "0;1")] * 2
    assert each[-1]["folder"] == "other/pos-freqs-2_seed-1" and each[-1]["budget_steps"] == "2"
    assert runs.read_manifest(tmp_path / "out" / each[-1]["folder"]).config.seed == 1
    for metric, error in (("psnr", 0.011), ("ssim", 1.1e-4), ("lpips", 1.1e-4)):
        seeds = np.array([float(row[metric]) for row in each]).reshape(2, 2, 2).mean(axis=0)  # [row, seed]
        assert [float(row[metric]) for row in summary] == pytest.approx(seeds.mean(axis=1), abs=error)
        deviations = [float(row[f"{metric}_std"]) for row in summary]
        assert deviations == pytest.approx(seeds.std(axis=1, ddof=1), abs=2 * error)
    assert float(summary[0]["psnr_std"]) > 0
    assert f"{summary[0]['psnr']} +/- {summary[0]['psnr_std']}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ("fast", 1500, None)),
        ({"steps": 9}, ("paper", 9, None)),
        ({"recipe": "paper"}, ("paper", None, 120)),
    ],
)
def test_a_cpu_takes_equal_fast_steps_unless_told_otherwise(settings, expected, scene, tmp_path, monkeypatch):
    def fit(*_, recipe, steps, seconds, **__):
        raise KeyboardInterrupt(recipe, steps, seconds)

    monkeypatch.setattr(ablation, "fit", fit)
    with pytest.raises(KeyboardInterrupt) as stop:
        ablation.ablate(scene, tmp_path, device="cpu", **settings)
    assert stop.value.args == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sweep": {"pos_freqs": [2, 99]}}, "--pos-freqs"),
        ({"sweep": {"pos_freqs": []}}, "at least one"),
        ({"method": "diver32"}, "NeRF's"),
        ({"views": 0}, "--views"),
        ({"seeds": [0, 1], "seed": 2}, "not both"),
        ({"sweep": {"width": [1]}}, "no setting"),
    ],
)
def test_bad_requests_fail_before_training(options, message, scene, tmp_path):
    with pytest.raises(UserError, match=message):
        ablation.ablate(scene, tmp_path / "out", steps=1, **options)
    assert not (tmp_path / "out").exists()
