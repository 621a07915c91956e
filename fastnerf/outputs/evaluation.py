"""Scoring a run against a scene's true images."""

import json
import logging
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

import imageio.v3 as iio
import torch
from torch import Tensor

from fastnerf.core import distributed, files
from fastnerf.core.cameras import evenly_spaced
from fastnerf.core.errors import UserError
from fastnerf.core.progress import track
from fastnerf.outputs import metrics
from fastnerf.outputs.metrics import psnr
from fastnerf.runs import format as runs
from fastnerf.runs.run import Run
from fastnerf.scenes import Scene, Split

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ViewScore:
    index: int  # in its split
    name: str
    psnr: float
    ssim: float | None  # None where the image or its mask is smaller than the metric's window
    lpips: float | None


@dataclass(frozen=True)
class Protocol:
    """What must be equal for two scores to be comparable."""

    scene: str
    split: str
    views: int
    views_in_split: int
    sizes: list[tuple[int, int]]  # each width and height that was scored
    downscale: int
    background: tuple[float, float, float]
    pixel_convention: str  # "centres" or "corners"
    masked: bool
    lpips_backbone: str | None
    bits: int = 8

    def __str__(self) -> str:
        sizes = "×".join(map(str, self.sizes[0])) if len(self.sizes) == 1 else f"{len(self.sizes)} sizes"
        background = {(1.0, 1.0, 1.0): "white", (0.0, 0.0, 0.0): "black"}.get(
            self.background, self.background
        )
        return (
            f"{self.scene}: {self.views} of {self.views_in_split} {self.split} views at {sizes} "
            f"(downscale {self.downscale}), {self.bits}-bit, over {background}, rays through pixel "
            f"{self.pixel_convention}{', masked pixels left out' * self.masked}"
        )


@dataclass(frozen=True)
class Scores:
    """Means of the per-view scores."""

    psnr: float
    ssim: float | None
    lpips: float | None
    views: int
    protocol: Protocol
    per_view: list[ViewScore]

    def json(self) -> str:
        return json.dumps(asdict(self), indent=2, allow_nan=False)

    def __str__(self) -> str:
        width = max(len(name) for name in ("mean", *(view.name for view in self.per_view)))
        return "\n".join(
            [
                *(f"{view.name:{width}}  {_figures(view)}" for view in self.per_view),
                f"{'mean':{width}}  {_figures(self)}",
                str(self.protocol),
            ]
        )


def evaluate(
    run: Run,
    views: int | None = None,
    split: str = "test",
    scene: Path | str | Scene | None = None,
    lpips: bool = False,
    save: Path | str | None = None,
) -> Scores:
    """Score at most `views` evenly spaced views, at the run's downscale.

    `scene` is where the run's scene lies now, if it moved. `save` is a folder for each render and its error
    map. Under torchrun every process calls this, scores its share and gets the whole result.
    """
    source = runs.open_scene(run, scene, split)
    indices = scorable(source, split, views)
    images = source.splits[split]
    network = _lpips(run) if lpips else None
    results: list[tuple[ViewScore | None, bool]] = []  # with whether the view is masked
    for index in track(distributed.share(indices), "Scoring"):
        mask = images.mask(index)
        if mask is not None and not mask.any():
            log.warning("Not scoring %s: its mask leaves no pixel", images.names[index])
            results.append((None, True))
            continue
        pair = (
            _saved(run, images, index, mask, Path(save, split).expanduser())
            if save
            else compare(run, images, index)
        )
        distance = network(*pair, mask) if network else None
        view = ViewScore(index, images.names[index], psnr(*pair, mask), metrics.ssim(*pair, mask), distance)
        results.append((view, mask is not None))
    results = distributed.collect(results)
    scored = [view for view, _ in results if view]
    if not scored:
        raise UserError(f"The masks of the {split} views leave no pixel to score. Zero means ignore.")
    protocol = Protocol(
        scene=source.name,
        split=split,
        views=len(scored),
        views_in_split=len(images),
        sizes=sorted({(w, h) for w, h in images.cameras.sizes[[view.index for view in scored]].tolist()}),
        downscale=source.downscale,
        background=run.space.background,
        pixel_convention="corners" if run.config.pixel_corners else "centres",
        masked=any(masked for _, masked in results),
        lpips_backbone="vgg" if network else None,
    )
    return Scores(
        psnr=fmean(view.psnr for view in scored),
        ssim=_mean([view.ssim for view in scored]),
        lpips=_mean([view.lpips for view in scored]),
        views=len(scored),
        protocol=protocol,
        per_view=scored,
    )


def scorable(scene: Scene, split: str, views: int | None) -> list[int]:
    """At most `views` evenly spaced views of a split, among those that have an image."""
    if views is not None and views < 1:
        raise UserError(f"--views must be at least 1, not {views}")
    imaged = {name: [i for i in range(len(s)) if s.has_image(i)] for name, s in scene.splits.items()}
    if not imaged.get(split):
        others = " or ".join(f"--split {name}" for name, indices in imaged.items() if indices)
        raise UserError(f"{scene.name} has no {split} images to score. Use {others}.")
    return [imaged[split][i] for i in evenly_spaced(len(imaged[split]), views)]


def compare(run: Run, split: Split, index: int) -> tuple[Tensor, Tensor]:  # [H, W, 3] uint8 each
    """A view's render and its true image, both over the run's background."""
    image = split.image(index)
    truth = image[..., :3] + (1 - image[..., 3:]) * torch.tensor(run.space.background)
    return metrics.to_bytes(run.render_view(split.cameras, index).rgb), metrics.to_bytes(truth)


def error_map(render: Tensor, truth: Tensor, mask: Tensor | None = None) -> Tensor:  # [H, W, 3] uint8
    """Mean absolute error, from black through red and yellow to white at a quarter of the range."""
    error = (render.float() - truth).abs().mean(dim=2, keepdim=True) / 255
    if mask is not None:
        error *= mask[..., None]
    return metrics.to_bytes(12 * error - torch.arange(3))


def _saved(run: Run, split: Split, index: int, mask: Tensor | None, stem: Path) -> tuple[Tensor, Tensor]:
    with (
        files.atomic(Path(f"{stem}-{index:04}-render.png")) as render_file,
        files.atomic(Path(f"{stem}-{index:04}-error.png")) as error_file,
    ):
        render, truth = compare(run, split, index)
        iio.imwrite(render_file, render.numpy())
        iio.imwrite(error_file, error_map(render, truth, mask).numpy())
    return render, truth


def _lpips(run: Run) -> metrics.Lpips | None:
    try:
        return metrics.Lpips(run.model.backend.device)
    except UserError as error:
        log.warning("Reporting PSNR and SSIM without LPIPS. %s", error)
        return None


def _mean(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _figures(score: ViewScore | Scores) -> str:
    ssim = "n/a" if score.ssim is None else f"{score.ssim:.4f}"
    lpips = "" if score.lpips is None else f"  LPIPS (VGG) {score.lpips:.4f}"
    return f"PSNR {score.psnr:5.2f} dB  SSIM {ssim}{lpips}"
