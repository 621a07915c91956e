import os
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so set before any is imported


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def device():
    """Where the kernels run: natively on a GPU, else in Triton's interpreter."""
    pytest.importorskip("triton")
    return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session")
def data():
    if "FASTNERF_DATA" not in os.environ:
        pytest.skip("FASTNERF_DATA is unset")
    return Path(os.environ["FASTNERF_DATA"])
