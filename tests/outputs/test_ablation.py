import csv
from dataclasses import asdict

import pytest
from PIL import Image

from fastnerf.cli import main
from fastnerf.config import Config
from fastnerf.core.errors import UserError
from fastnerf.runs import format as runs
from fastnerf.training import ablation

TINY = {"steps": 2, "batch_rays": 8, "coarse_samples": 4, "fine_samples": 4, "downscale": 2, "device": "cpu"}


def table(folder):
    with (folder / "table.csv").open(newline="") as file:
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
        assert sheet.size == (5 * ablation.TILE, 2 * (ablation.TILE + ablation.CAPTION))
    with pytest.raises(UserError, match="--seed"):
        ablation.ablate(scene, tmp_path, views=1, seed=1, **TINY)


def test_a_sweep_from_the_command_line(scene, tmp_path, capsys):
    flags = "--pos-freqs 0 2 --dir-freqs 1 --steps 2 --batch-rays 8 --downscale 4 --views 1"
    main(["ablate", str(scene), "--out", str(tmp_path), *flags.split()])
    assert [row["row"] for row in table(tmp_path)] == ["pos-freqs-0", "pos-freqs-2"]
    config = runs.read_manifest(tmp_path / "pos-freqs-2").config
    assert (config.pos_freqs, config.dir_freqs, config.recipe) == (2, 1, "fast")
    assert f"pos-freqs-2{table(tmp_path)[1]['psnr']:>9}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sweep": {"pos_freqs": [2, 99]}}, "--pos-freqs"),
        ({"sweep": {"pos_freqs": []}}, "at least one"),
        ({"method": "diver32"}, "NeRF's"),
        ({"views": 0}, "--views"),
    ],
)
def test_bad_requests_fail_before_training(options, message, scene, tmp_path):
    with pytest.raises(UserError, match=message):
        ablation.ablate(scene, tmp_path / "out", steps=1, **options)
    assert not (tmp_path / "out").exists()
