"""Structure from motion. Run as a script by `poses.py`, which follows its log; it never imports torch.

It reads a job from the JSON file that it is given, and writes the largest model and `result.json`.
"""

import json
import math
import signal
import sys
from itertools import combinations
from pathlib import Path
from typing import Any

import pycolmap

FEATURE_SIDE = 1600  # the most pixels along an image's longer side
FEATURES = 2500
EXTRACTORS = 8  # the most threads, each of which holds an image pyramid
KEYFRAMES = 20  # spread over the capture and all matched with one another, which closes loops
PAIRS_A_BLOCK = 32
WELL_SHARED = 10  # images of one camera that suffice to fit its whole lens
ENOUGH = 0.95  # the share registered at which matching every pair is not worth its time
MAX_EXHAUSTIVE = 400  # images; the time grows with their square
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


def reconstruct(job: dict[str, Any], scratch: Path) -> None:
    images, database = job["images"], scratch / "database.db"
    names = sorted(name for group in job["groups"] for name in group["names"])
    pycolmap.set_random_seed(0)
    _stage("Finding features", len(names))
    for group in job["groups"]:
        # COLMAP doubles every image first, which only small ones need.
        sift = {
            "max_num_features": FEATURES,
            "first_octave": -1 if group["side"] < 1000 else 0,
            "peak_threshold": 0.004,
        }
        pycolmap.extract_features(
            database,
            images,
            group["names"],
            pycolmap.CameraMode.SINGLE,
            pycolmap.ImageReaderOptions(
                camera_model="OPENCV" if len(group["names"]) >= WELL_SHARED else "SIMPLE_RADIAL"
            ),
            pycolmap.FeatureExtractionOptions(
                {"max_image_size": FEATURE_SIDE, "num_threads": min(job["threads"], EXTRACTORS), "sift": sift}
            ),
        )

    likely = likely_pairs(len(names))
    rest = set(combinations(range(len(names)), 2)) - likely if len(names) <= MAX_EXHAUSTIVE else set()
    models: list[pycolmap.Reconstruction] = []
    for label, pairs in (("Matching neighbours", likely), ("Matching all other pairs", rest)):
        if not pairs or any(model.num_reg_images() >= ENOUGH * len(names) for model in models):
            continue
        _stage(label, math.ceil(len(pairs) / PAIRS_A_BLOCK))
        (scratch / "pairs.txt").write_text(
            "".join(f"{names[a]} {names[b]}\n" for a, b in sorted(pairs)), encoding="utf-8"
        )
        pycolmap.match_image_pairs(
            database,
            pycolmap.FeatureMatchingOptions(num_threads=job["threads"]),
            pycolmap.ImportedPairingOptions(match_list_path=scratch / "pairs.txt", block_size=PAIRS_A_BLOCK),
        )
        _stage("Placing cameras", len(names))
        options = pycolmap.IncrementalPipelineOptions(MAPPING | {"num_threads": job["threads"]})
        models = list(pycolmap.incremental_mapping(database, images, scratch, options).values())

    models.sort(key=lambda model: -model.num_reg_images())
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
    (scratch / "result.json").write_text(json.dumps({"models": registered, "error": error}))


def likely_pairs(count: int) -> set[tuple[int, int]]:
    """Images close in name order, and keyframes: a number that grows as count · log(count)."""
    gaps = {3, *(2**power for power in range(count.bit_length()))}
    keyframes = sorted({index * count // KEYFRAMES for index in range(KEYFRAMES)})
    return {(a, a + gap) for gap in gaps for a in range(count - gap)} | set(combinations(keyframes, 2))


def _stage(label: str, steps: int) -> None:
    print(f"\nstage {steps} {label}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    if sys.platform != "win32":
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # ends this process if its parent is killed
    path = Path(sys.argv[1])
    reconstruct(json.loads(path.read_bytes()), path.parent)
