"""Choosing still frames from a video."""

from contextlib import closing
from itertools import groupby
from pathlib import Path

import numpy as np
from PIL import Image

from fastnerf.core.errors import UserError, require
from fastnerf.core.progress import track

SUFFIXES = (".mp4", ".mov", ".m4v", ".avi", ".mkv", ".webm", ".mts")
FRAMES = 100


def extract_frames(video: Path, folder: Path, count: int) -> list[Path]:
    """Cut a video into `count` equal stretches and save the sharpest frame of each, upright."""
    ffmpeg = require("imageio_ffmpeg", "video")
    source = f"file:{video.absolute()}"  # so that no name reads as an option or a protocol
    files = []
    try:
        # Passing frames through as they are keeps a variable frame rate from repeating some.
        with closing(ffmpeg.read_frames(source, output_params=["-fps_mode", "passthrough"])) as frames:
            metadata = next(frames)
            width, height = metadata["size"]
            total = round(metadata["duration"] * metadata["fps"]) or ffmpeg.count_frames_and_secs(source)[0]
            stretches = groupby(
                enumerate(frames), lambda item: min(item[0] * count // max(total, 1), count - 1)
            )
            for _, (_, stretch) in zip(track(range(min(count, total)), "Choosing frames"), stretches):
                pictures = (
                    (i, np.frombuffer(data, np.uint8).reshape(height, width, 3)) for i, data in stretch
                )
                index, picture = max(pictures, key=lambda item: _sharpness(item[1]))
                files.append(folder / f"frame_{index:07}.jpg")
                Image.fromarray(picture).save(files[-1], quality=95, subsampling=0)
    except (OSError, RuntimeError) as error:
        reason = str(error).strip().splitlines()[-1]
        raise UserError(f"Cannot read {video} as a video ({reason}). Export it again as an MP4.") from error
    return files


def _sharpness(picture: np.ndarray) -> float:
    """The mean square of the green channel's second differences, on a sample of rows and columns."""
    lines = picture[::8, :, 1], picture[:, ::8, 1].T
    return sum(float(np.square(np.diff(line.astype(np.float32), 2)).mean()) for line in lines)
