"""A machine that cannot use its GPU, or the kernels, is told why and what to do, in one line."""

import logging
import sysconfig

import pytest
import torch

from fastnerf import UserError
from fastnerf.core import backend, requirements

BUILT = ["sm_75", "sm_80", "sm_90", "sm_120", "compute_120"]


@pytest.fixture
def machine(monkeypatch, caplog):
    def pose(capability=(9, 0), driver=(13, 0), cuda="13.0"):
        works = bool(cuda) and driver >= (13, 0)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(requirements, "driver_cuda", lambda: driver)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        answers = {"is_available": works, "device_count": 1, "get_device_capability": capability}
        answers |= {"get_arch_list": BUILT, "get_device_name": "card", "set_device": None}
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)

    monkeypatch.setattr(logging.getLogger("fastnerf"), "handlers", [])
    caplog.set_level(logging.WARNING, "fastnerf")
    return pose


@pytest.mark.parametrize(
    ("facts", "remedy"),
    [
        ({"capability": (7, 0)}, "cu126"),
        ({"capability": (6, 1)}, "cu126"),
        ({"driver": (12, 4)}, "Update the driver, or run"),
        ({"driver": (11, 8)}, "Update the driver."),
        ({"cuda": None}, "built without CUDA"),
    ],
)
def test_an_unusable_gpu(machine, caplog, facts, remedy):
    machine(**facts)
    assert not backend.choose().gpu
    (line,) = caplog.text.splitlines()
    assert remedy in line
    with pytest.raises(UserError, match=remedy):
        backend.choose("cuda")


@pytest.mark.parametrize("capability", [(7, 5), (8, 9), (12, 1), (13, 0)])
def test_a_card_runs_its_generations_code_or_ptx(machine, capability):
    machine(capability)
    assert backend.choose(precision="fp32").gpu


@pytest.mark.parametrize(("capability", "remedy"), [((7, 5), "8.0 or later"), ((9, 0), "-dev")])
def test_a_gpu_without_the_kernels(machine, caplog, monkeypatch, tmp_path, capability, remedy):
    pytest.importorskip("triton")
    machine(capability)
    monkeypatch.setenv("CC", "cc")
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    chosen = backend.choose()
    (line,) = caplog.text.splitlines()
    assert chosen.gpu and not chosen.fused and remedy in line
