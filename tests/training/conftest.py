import shutil
import signal
from functools import partial
from pathlib import Path

import pytest

import fastnerf
from fastnerf.scenes.builtin import write_blender
from fastnerf.training.loop import Trainer


@pytest.fixture(scope="session")
def scene(tmp_path_factory):
    """A small scene on disk, shared by the tests: copy it before changing it."""
    folder = tmp_path_factory.mktemp("scenes") / "toy"
    write_blender(folder, 16, 6)
    return folder


@pytest.fixture
def interrupt(monkeypatch, request):
    """Raise a real signal during a chosen step."""

    def arm(step, number=signal.SIGINT):
        advance = Trainer._advance
        request.addfinalizer(
            partial(signal.signal, number, signal.signal(number, signal.SIG_DFL))
        )  # not ignored

        def signalling(self):
            if self.step == step - 1:
                signal.raise_signal(number)
            advance(self)

        monkeypatch.setattr(Trainer, "_advance", signalling)

    return arm


@pytest.fixture(scope="session")
def trained(scene, tmp_path_factory):
    return fastnerf.fit(
        scene, tmp_path_factory.mktemp("trained") / "run", steps=3, batch_rays=32, device="cpu"
    ).folder


@pytest.fixture
def run(trained, tmp_path):
    return Path(shutil.copytree(trained, tmp_path / "run"))
