"""A finished run stays whole until the run that replaces or extends it has finished."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import fastnerf
from fastnerf import UserError
from fastnerf.cli import main
from fastnerf.runs import format as runs
from fastnerf.scenes.builtin import write_blender
from tests.training.test_runs import FAST, assert_same_state, contents


class Killed(BaseException):
    """Leaves the folder as kill -9 would: nothing more is saved."""


def killed(*_):
    raise Killed


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    write_blender(folder := tmp_path_factory.mktemp("scenes") / "other", 16, 5)
    return folder


def logged(folder):
    return [json.loads(line)["step"] for line in (folder / runs.LOG).read_text().splitlines()]


@pytest.mark.parametrize("again", [{}, {"overwrite": True}])
@pytest.mark.parametrize("how", ["Ctrl-C", "kill"])
def test_an_overwrite_that_stops_keeps_the_old_run_and_resumes(other, run, tmp_path, interrupt, how, again):
    before, new = contents(run), FAST | {"steps": 4, "pos_freqs": 2}
    fastnerf.fit(other, tmp_path / "direct", **new)
    if how == "Ctrl-C":
        interrupt(2)
    with pytest.raises((KeyboardInterrupt, Killed)):
        fastnerf.fit(other, run, overwrite=True, callback=killed if how == "kill" else None, **new)
    assert contents(run) == before
    fastnerf.fit(other, run, resume=True, **again, **new)
    assert_same_state(run, tmp_path / "direct")
    assert fastnerf.load(run).scene == other and logged(run)[-1] == 4 and not (run / runs.NEXT).exists()


def test_overwrite_with_resume_carries_on_only_the_run_asked_for(scene, other, run):
    before = contents(run)
    fastnerf.fit(scene, run, overwrite=True, resume=True, steps=3, **FAST)
    assert contents(run) == before
    assert fastnerf.fit(other, run, overwrite=True, resume=True, steps=2, **FAST).step == 2
    assert fastnerf.load(run).scene == other


def test_a_saved_crop_stays_with_its_scene(scene, other, run):
    (run / runs.CROP).write_text("box")
    fastnerf.fit(scene, run, overwrite=True, steps=1, train_views=2, **FAST)
    assert (run / runs.CROP).exists()
    fastnerf.fit(other, run, overwrite=True, steps=1, **FAST)
    assert not (run / runs.CROP).exists() and (run / f"earlier-{runs.CROP}").read_text() == "box"


def test_an_extension_that_stops_keeps_the_finished_run(scene, run, interrupt):
    before = contents(run)
    interrupt(5)
    with pytest.raises(KeyboardInterrupt):
        fastnerf.fit(scene, run, resume=True, steps=7, **FAST)
    assert contents(run) == before and fastnerf.load(run / runs.NEXT).step == 5
    assert fastnerf.fit(scene, run, resume=True, steps=3, **FAST).step == 3  # the first command again
    assert contents(run) == before
    assert fastnerf.fit(scene, run, resume=True, **FAST).step == 7
    assert {3, 5, 7} <= set(logged(run))


def test_a_crash_at_any_point_of_the_move_loses_nothing(other, trained, tmp_path, monkeypatch):
    replace, new = Path.replace, FAST | {"steps": 1, "seed": 5}
    for allowed in range(5):
        run, moves = shutil.copytree(trained, tmp_path / str(allowed)), iter(range(allowed))

        def crashing(path, target, moves=moves):
            if path.parent.name == runs.NEXT and next(moves, None) is None:
                raise Killed
            return replace(path, target)

        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(Path, "replace", crashing)
            fastnerf.fit(other, run, overwrite=True, **new)
        with pytest.raises(UserError, match="--resume"):
            fastnerf.load(run)
        fastnerf.fit(other, run, resume=True, callback=killed, **new)
        assert fastnerf.load(run).config.seed == 5 and (run / runs.PREVIEW).exists()


@pytest.mark.parametrize("budget", [{"steps": 2}, {"seconds": 0.001}, {"steps": 3, "precision": "fp32"}])
def test_a_budget_that_is_spent_changes_nothing(scene, run, budget):
    before = contents(run)
    assert fastnerf.fit(scene, run, resume=True, **budget, **FAST).config.steps == 3
    assert contents(run) == before


def test_a_run_stopped_after_its_last_step_is_finished(scene, trained, tmp_path, interrupt):
    interrupt(3)
    with pytest.raises(KeyboardInterrupt):
        fastnerf.fit(scene, tmp_path, steps=3, **FAST)
    assert fastnerf.fit(scene, tmp_path, resume=True, steps=2, **FAST).config.steps == 3
    assert runs.read_tensors(tmp_path / runs.MODEL)[1].finished


def test_the_advice_for_a_run_given_as_a_scene_works(scene, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fastnerf.fit(scene, "run", method="diver32", grid=8, steps=1, seed=2, train_views=3, **FAST)
    with pytest.raises(SystemExit):
        main(["fit", "run"])
    main([*capsys.readouterr().err.split("fastnerf ")[-1].split(), "--steps", "2"])
    assert fastnerf.load("run").step == 2


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such signal")
def test_sigterm_leaves_no_partial_folder(tmp_path):
    code = """
import pathlib, signal, sys
from fastnerf.core.files import atomic
with atomic(pathlib.Path(sys.argv[1])) as partial:
    partial.write_text("half")
    signal.raise_signal(signal.SIGTERM)
"""
    assert subprocess.run([sys.executable, "-c", code, tmp_path / "file"]).returncode == 128 + signal.SIGTERM
    assert not any(tmp_path.iterdir())


def test_a_folder_replaces_an_empty_one_under_the_rules_of_windows(trained, tmp_path, monkeypatch):
    replace = Path.replace
    monkeypatch.setattr(Path, "replace", lambda a, b: killed() if b.is_dir() else replace(a, b))
    runs.create(tmp_path, fastnerf.load(trained))
    assert fastnerf.load(tmp_path).step == 3
