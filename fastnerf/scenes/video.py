"""Choosing still frames from a video."""

import subprocess
from contextlib import closing
from itertools import groupby
from pathlib import Path

import numpy as np
from PIL import Image

from fastnerf.core.errors import UserError, require
from fastnerf.core.progress import track

SUFFIXES = (".mp4", ".mov", ".m4v", ".avi", ".mkv", ".webm", ".mts")
FRAMES = 100
HDR_CURVES = ("arib-std-b67", "smpte2084")  # HLG, which phones record, and PQ
# Diffuse white, at 203 nits, becomes white, and the highlights above it are squeezed into the last tenth.
TONE_MAP = (
    "zscale=t=linear:npl=203,format=gbrpf32le,zscale=p=bt709,tonemap=mobius:param=0.9:peak=5:desat=0,"
    "zscale=t=bt709,format=rgb24"
)


def extract_frames(video: Path, folder: Path, count: int) -> list[Path]:
    """Cut a video into `count` equal stretches and save the sharpest frame of each, upright."""
    ffmpeg = require("imageio_ffmpeg", "video")
    source = f"file:{video.absolute()}"  # so that no name reads as an option or a protocol
    files = []
    try:
        total, hdr = _probe(ffmpeg.get_ffmpeg_exe(), source)
        # Passing frames through as they are keeps a variable frame rate from repeating some.
        options = ["-map", "0:V:0", "-fps_mode", "passthrough", *["-vf", TONE_MAP] * hdr]
        with closing(ffmpeg.read_frames(source, output_params=options)) as frames:
            width, height = next(frames)["size"]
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


def _probe(program: str, source: str) -> tuple[int, bool]:
    """The number of frames, and whether they are HDR. The file's duration may be that of its sound."""
    command = [
        program,
        "-nostdin",
        "-hide_banner",
        "-i",
        source,
        "-map",
        "0:V:0",
        "-c",
        "copy",
        "-f",
        "framecrc",
        "-",
    ]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", check=False)
    if result.returncode:
        raise RuntimeError(result.stderr.strip() or f"ffmpeg stopped with code {result.returncode}")
    stream = next((line for line in result.stderr.splitlines() if ": Video: " in line), "")
    packets = [line for line in result.stdout.splitlines() if line.startswith("0,")]
    return len(packets), any(curve in stream for curve in HDR_CURVES)


def _sharpness(picture: np.ndarray) -> float:
    """The mean square of the green channel's second differences, on a sample of rows and columns."""
    lines = picture[::8, :, 1], picture[:, ::8, 1].T
    return sum(float(np.square(np.diff(line.astype(np.float32), 2)).mean()) for line in lines)
