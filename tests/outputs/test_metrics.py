import math
import sys
from types import SimpleNamespace

import pytest
import torch

from fastnerf.core.errors import UserError
from fastnerf.outputs import metrics


@pytest.fixture
def pair():
    truth = torch.linspace(0, 1, 48)[None, :, None] * torch.rand(36, 1, 3)
    return metrics.to_bytes(truth + 0.05 * torch.randn_like(truth)), metrics.to_bytes(truth)


def test_scores_match_scikit_image(pair):
    peer = pytest.importorskip("skimage.metrics")
    render, truth = (image.numpy() for image in pair)
    options = {"channel_axis": 2, "gaussian_weights": True, "sigma": 1.5, "use_sample_covariance": False}
    assert metrics.ssim(*pair) == pytest.approx(
        peer.structural_similarity(render, truth, **options), abs=1e-9
    )
    assert metrics.psnr(*pair) == pytest.approx(peer.peak_signal_noise_ratio(truth, render), abs=1e-9)


def test_closed_forms():
    grey = torch.full((12, 12, 3), 100, dtype=torch.uint8)
    assert metrics.psnr(grey + 5, grey) == pytest.approx(20 * math.log10(255 / 5))
    assert metrics.psnr(grey, grey) == pytest.approx(metrics.MAX_PSNR)
    assert metrics.ssim(grey, grey) == pytest.approx(1)
    assert metrics.ssim(grey[:10], grey[:10]) is None
    with pytest.raises(ValueError, match="uint8"):
        metrics.psnr(grey / 255, grey / 255)


def test_masked_scores_are_those_of_the_crop(pair):
    render, truth = pair
    mask = torch.zeros(36, 48, dtype=torch.bool)
    mask[:, :30] = True
    render[~mask] = 255
    for score in (metrics.psnr, metrics.ssim):
        assert score(render, truth, mask) == pytest.approx(score(render[:, :30], truth[:, :30]))
    assert metrics.ssim(render, truth, mask & (torch.arange(48) < 5)) is None


def stand_in_lpips(monkeypatch, network):
    module = SimpleNamespace(LearnedPerceptualImagePatchSimilarity=network)
    monkeypatch.setitem(sys.modules, "torchmetrics.image.lpip", module)


class MeanDifference(torch.nn.Module):
    def __init__(self, net_type):
        super().__init__()
        assert net_type == "vgg"
        print("Downloading")

    def forward(self, first, second):
        assert first.shape[:2] == (1, 3)
        self.extremes = float(first.min()), float(second.max())
        return (first - second).abs().mean()


def offline(net_type):
    raise OSError("no route to host")


def test_lpips_gets_minus_one_to_one(monkeypatch, capsys):
    stand_in_lpips(monkeypatch, MeanDifference)
    lpips, black = metrics.Lpips(torch.device("cpu")), torch.zeros(20, 24, 3, dtype=torch.uint8)
    assert lpips(black, black + 255) == 2
    assert lpips.network.extremes == (-1, 1)
    assert lpips(black, black + 255, (torch.arange(24) < 6).expand(20, 24)) == 0.5
    assert lpips(black[:15], black[:15]) is None
    assert not capsys.readouterr().out


def test_lpips_without_its_backbone(monkeypatch):
    stand_in_lpips(monkeypatch, offline)
    with pytest.raises(UserError, match=r"no route to host.*\[lpips\]"):
        metrics.Lpips(torch.device("cpu"))
