"""Structure from motion. Run as a script by `sfm.py`, which follows its log; it never imports torch.

It reads a job from the JSON file that it is given, and writes the largest model and `result.json`.
"""

import json
import math
import signal
import sys
from itertools import combinations, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pycolmap

FEATURE_SIDE = 1600  # the most pixels along an image's longer side
EXTRACTORS = 8  # the most threads, each of which holds an image pyramid
KEYFRAMES = 20  # spread over the capture and all matched with one another, which closes loops
PAIRS_A_BLOCK = 32
WELL_SHARED = 10  # images of one camera that suffice to fit its whole lens
ENOUGH = 0.95  # the share registered at which starting over is not worth its time
MAX_EXHAUSTIVE = 400  # images; the time grows with their square
MAX_LEFT = 40  # unplaced images that are matched with every other
FOLD = math.radians(60)  # by which a model may turn two cameras further apart than their own matches do
DRIFT = math.radians(20)  # that unfolding may add between two cameras that truly match
UNFOLDINGS = 3
# Fewer and looser adjustments than COLMAP's while the model grows; a full one follows.
MAPPING = {
    "random_seed": 0,
    "min_model_size": 3,
    "extract_colors": False,
    "ba_global_frames_ratio": 1.4,
    "ba_global_points_ratio": 1.4,
    "ba_global_max_refinements": 2,
    "ba_global_function_tolerance": 1e-5,
    "ba_local_max_refinements": 1,
    "ba_local_function_tolerance": 1e-3,
}


class Effort(NamedTuple):
    """One way to find and match features."""

    label: str
    features: int  # the most in an image
    threshold: float  # the least contrast of one
    doubled_below: int  # COLMAP doubles every image first, which usually only small ones need
    lens: str  # for a camera with many images; those with few get SIMPLE_RADIAL


# Guided matching and fewer inliers place more photos too, but some of those tens of degrees off.
EFFORTS = (
    Effort("Finding features", 2500, 0.004, 1000, "OPENCV"),
    Effort("Trying again with more features and a simpler lens", 8192, 0.002, 10**9, "SIMPLE_RADIAL"),
)


class Attempt(NamedTuple):
    models: list[pycolmap.Reconstruction]  # the largest first
    creases: list[tuple[str, str]]  # that it had at first; see `_unfold`
    sound: bool  # whether none is left


def reconstruct(job: dict[str, Any], scratch: Path) -> None:
    names = sorted(name for group in job["groups"] for name in group["names"])
    pycolmap.set_random_seed(0)
    attempts: list[Attempt] = []
    for index, effort in enumerate(EFFORTS):
        (folder := scratch / str(index)).mkdir()
        attempts.append(_attempt(job, names, effort, folder))
        if _size(attempts[-1].models) >= ENOUGH * len(names) and attempts[-1].sound:
            break
    models, _, sound = max(attempts, key=lambda x: (x.sound, _size(x.models)))
    registered = [sorted(model.images[i].name for i in model.reg_image_ids()) for model in models]
    if models:
        _stage("Refining", 1)
        shared = all(len(group["names"]) >= WELL_SHARED for group in job["groups"])
        adjustment = pycolmap.BundleAdjustmentOptions(
            refine_principal_point=shared and len(registered[0]) >= 2 * WELL_SHARED
        )
        pycolmap.bundle_adjustment(models[0], adjustment)
        models[0].update_point_3d_errors()
        models[0].write(job["model"])
    error = models[0].compute_mean_reprojection_error() if models else None
    creases = sorted({crease for attempt in attempts for crease in attempt.creases})
    result = {"models": registered, "error": error, "creases": creases, "sound": sound}
    (scratch / "result.json").write_text(json.dumps(result))


def _attempt(job: dict[str, Any], names: list[str], effort: Effort, scratch: Path) -> Attempt:
    database = scratch / "database.db"
    _extract(job, effort, database)
    matched: set[tuple[int, int]] = set()

    def place(
        label: str, pairs: set[tuple[int, int]], start: Path | str = ""
    ) -> list[pycolmap.Reconstruction]:
        if pairs := pairs - matched:
            matched.update(pairs)
            _stage(label, math.ceil(len(pairs) / PAIRS_A_BLOCK))
            listing = scratch / "pairs.txt"
            listing.write_text(
                "".join(f"{names[a]} {names[b]}\n" for a, b in sorted(pairs)), encoding="utf-8"
            )
            pycolmap.match_image_pairs(
                database,
                pycolmap.FeatureMatchingOptions(num_threads=job["threads"]),
                pycolmap.ImportedPairingOptions(match_list_path=listing, block_size=PAIRS_A_BLOCK),
            )
        _stage("Placing cameras", len(names))
        options = pycolmap.IncrementalPipelineOptions(MAPPING | {"num_threads": job["threads"]})
        models = pycolmap.incremental_mapping(database, job["images"], scratch, options, input_path=start)
        return sorted(models.values(), key=lambda model: -model.num_reg_images())

    models = place("Matching neighbours", likely_pairs(len(names)))
    every = set(combinations(range(len(names)), 2)) if len(names) <= MAX_EXHAUSTIVE else set()
    if _size(models) < ENOUGH * len(names) and every - matched:
        models = max(models, place("Matching all other pairs", every), key=_size)
    if 0 < _size(models) < len(names):
        # The largest model grows on, and takes in the images of the others where they touch it.
        placed = {models[0].images[i].name for i in models[0].reg_image_ids()}
        left = [index for index, name in enumerate(names) if name not in placed]
        pairs = bridging_pairs(left, len(names))
        (start := scratch / "start").mkdir()
        models[0].write(start)
        models = max(models, place("Matching the images left over", pairs, start)[:1] + models[1:], key=_size)
    creases, false = _unfold(models, database)
    first = creases
    for _ in range(UNFOLDINGS):
        if false:
            with pycolmap.Database.open(database) as opened:
                for pair in false:
                    opened.delete_two_view_geometry(*pair)
            models = place("", set())
            creases, false = _unfold(models, database)
    return Attempt(models, first, not creases)


def _unfold(
    models: list[pycolmap.Reconstruction], database: Path
) -> tuple[list[tuple[str, str]], list[tuple[int, int]]]:
    """The creases of the largest model, by name, and the matched pairs that fold it, by id.

    Where two sides of a subject look alike, the photos of both land on one. At a crease, consecutive photos
    match as well as is usual, and yet face far apart. Turning each stretch by its crease's own matches shows
    where the cameras really faced.
    """
    if not models:
        return [], []
    images = sorted((models[0].images[i] for i in models[0].reg_image_ids()), key=lambda image: image.name)
    placed = {image.image_id: image.cam_from_world().rotation for image in images}
    unfolded, correction, creases = dict(placed), pycolmap.Rotation3d(), []
    with pycolmap.Database.open(database) as opened:
        pairs = [pycolmap.pair_id_to_image_pair(x) for x in opened.read_two_view_geometry_num_inliers()[0]]
        steps = [opened.read_two_view_geometry(a, b) for a, b in pairwise(placed)]
        usual = np.median([len(step.inlier_matches) for step in steps])  # none, unless the names are in order
        for (a, b), step in zip(pairwise(placed), steps):
            apart = placed[a].angle_to(placed[b])
            if apart > FOLD and 0 < usual / 4 <= len(step.inlier_matches):
                pycolmap.estimate_two_view_geometry_pose(*_view(opened, a), *_view(opened, b), step)
                if (move := step.cam2_from_cam1) and apart > move.rotation.angle() + FOLD:
                    creases.append((models[0].images[a].name, models[0].images[b].name))
                    correction = placed[b].inverse() * move.rotation * unfolded[a]
            unfolded[b] = placed[b] * correction
    return creases, [
        (a, b)
        for a, b in pairs
        if {a, b} <= placed.keys()
        and unfolded[a].angle_to(unfolded[b]) > placed[a].angle_to(placed[b]) + DRIFT
    ]


def _view(database: pycolmap.Database, image: int) -> tuple[pycolmap.Camera, np.ndarray]:
    """Its keypoints, with its lens as first guessed: a fold distorts the model's."""
    return database.read_camera(database.read_image(image).camera_id), database.read_keypoints(image)[:, :2]


def _extract(job: dict[str, Any], effort: Effort, database: Path) -> None:
    _stage(effort.label, sum(len(group["names"]) for group in job["groups"]))
    for group in job["groups"]:
        sift = {
            "max_num_features": effort.features,
            "first_octave": -1 if group["side"] < effort.doubled_below else 0,
            "peak_threshold": effort.threshold,
        }
        lens = effort.lens if len(group["names"]) >= WELL_SHARED else "SIMPLE_RADIAL"
        pycolmap.extract_features(
            database,
            job["images"],
            group["names"],
            pycolmap.CameraMode.SINGLE,
            pycolmap.ImageReaderOptions(camera_model=lens, mask_path=job["masks"]),
            pycolmap.FeatureExtractionOptions(
                {"max_image_size": FEATURE_SIDE, "num_threads": min(job["threads"], EXTRACTORS), "sift": sift}
            ),
        )


def _size(models: list[pycolmap.Reconstruction]) -> int:
    return models[0].num_reg_images() if models else 0


def likely_pairs(count: int) -> set[tuple[int, int]]:
    """Images close in name order, and keyframes: a number that grows as count · log(count)."""
    gaps = {3, *(2**power for power in range(count.bit_length()))}
    keyframes = sorted({index * count // KEYFRAMES for index in range(KEYFRAMES)})
    return {(a, a + gap) for gap in gaps for a in range(count - gap)} | set(combinations(keyframes, 2))


def bridging_pairs(left: list[int], count: int) -> set[tuple[int, int]]:
    """An even sample of the unplaced images, each with every other: a stretch may touch the rest anywhere."""
    sample = left[:: math.ceil(len(left) / MAX_LEFT)]
    return {(min(a, b), max(a, b)) for a in sample for b in range(count) if a != b}


def _stage(label: str, steps: int) -> None:
    print(f"\nstage {steps} {label}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    if sys.platform != "win32":
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # ends this process if its parent is killed
    path = Path(sys.argv[1])
    reconstruct(json.loads(path.read_bytes()), path.parent)
