"""Imports run one way."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]
# From the bottom up.
LEVELS = [
    "core",
    "config",
    "scenes",
    "models",
    "runs",
    "renderer",
    "outputs",
    "training",
    "baselines",
    "viewer",
    "cli",
    "__main__",
    "__init__",
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)


def test_no_module_imports_from_above():
    paths = sorted((ROOT / "fastnerf").rglob("*.py"))
    pairs = {
        (Path(p.relative_to(ROOT).parts[1]).stem, n[1])
        for p in paths
        for n in imports(p)
        if n[0] == "fastnerf"
    }
    assert ("training", "models") in pairs
    assert not {(user, used) for user, used in pairs if LEVELS.index(used) > LEVELS.index(user)}


def test_the_loop_knows_neither_model_and_they_do_not_know_each_other():
    for pattern, strangers in [
        ("training/loop.py", {"nerf", "diver"}),
        ("models/nerf/*.py", {"diver"}),
        ("models/diver/*.py", {"nerf"}),
    ]:
        names = {
            part for path in (ROOT / "fastnerf").glob(pattern) for name in imports(path) for part in name
        }
        assert names and not names & strangers


def test_kernels_stand_alone_and_definitions_need_no_triton():
    paths = sorted((ROOT / "kernels/fastnerf_kernels").rglob("*.py"))
    assert paths
    for path in paths:
        for name in imports(path):
            assert name[0] != "fastnerf", path
            assert path.stem.endswith("_triton") or "triton" not in ".".join(name), path
