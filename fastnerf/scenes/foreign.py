"""Other programs' pose files, which are not read: naming them, with the way to convert each."""

from pathlib import Path

from fastnerf.scenes.capture import some

ARRAYS = "Load its poses in Python and pass them to fastnerf.scene_from_arrays"
COLMAP = "Export them from there in COLMAP's format"
# Patterns in a scene's folder, a word that the file must hold, its maker and the way to convert it.
KINDS = (
    ("*.json", b'"transform_matrix', "a JSON layout under another name", "Give that file as the scene"),
    ("*.xml", b"<chunk", "Metashape", COLMAP + ", or convert them with `ns-process-data metashape`"),
    (
        "*.csv",
        b"#name,x,y,",
        "RealityCapture",
        COLMAP + ", or convert them with `ns-process-data realitycapture`",
    ),
    ("keyframes/*cameras/*.json", b"", "Polycam", "Convert them with `ns-process-data polycam`"),
    ("metadata.json", b'"poses"', "Record3D", "Convert them with `ns-process-data record3d`"),
    (
        "cameras*.npz",
        b"world_mat",
        "NeuS or IDR",
        ARRAYS + "; each world_mat is K times OpenCV's world-to-camera",
    ),
    ("frame_*.json", b"", "ARKit", ARRAYS + "; cameraPoseARFrame is camera-to-world, with the same axes"),
    ("odometry.csv", b"", "Stray Scanner", ARRAYS),
    ("cams/*_cam.txt", b"", "MVSNet", ARRAYS),
    ("camera/*.json", b"", "Nerfies", ARRAYS),
    ("cameras.json", b"", "another program", ARRAYS),
    ("cameras*.npz", b"", "another program", ARRAYS),
    ("*.sfm", b"", "Meshroom", ARRAYS),
    ("*.nvm", b"", "VisualSFM", ARRAYS),
    ("bundle*.out", b"", "Bundler", ARRAYS),
)


def foreign_poses(folder: Path) -> str | None:
    """A sentence or two on the pose files in a folder, if it has any."""
    for pattern, word, maker, advice in KINDS:
        if files := [file for file in sorted(folder.glob(pattern))[:1000] if _holds(file, word)]:
            names = some([file.relative_to(folder) for file in files])
            return f"{folder} has camera poses in {names} ({maker}), which are not read from there. {advice}."
    return None


def _holds(path: Path, word: bytes) -> bool:
    try:
        with path.open("rb") as file:
            return word in file.read(2**16)
    except OSError:
        return False
