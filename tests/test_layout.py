"""Imports run one way."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]
# From the bottom up. Modules that are not listed are what a user can do, and lie just below the command line.
LEVELS = [
    "errors config files peers distributed cameras space backend model tracking",
    "scenes",
    "nerf diver",
    "methods run runs",
    "graphs optim batches train",
    "",
    "cli __init__ __main__",
]


def level(module):
    return next((i for i, names in enumerate(LEVELS) if module in names.split()), LEVELS.index(""))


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
    assert ("fitting", "train") in pairs
    assert not {(user, used) for user, used in pairs if level(used) > level(user)}
    assert not pairs & {("train", "nerf"), ("train", "diver"), ("nerf", "diver"), ("diver", "nerf")}


def test_kernels_stand_alone_and_definitions_need_no_triton():
    paths = sorted((ROOT / "kernels/fastnerf_kernels").glob("*.py"))
    assert paths
    for path in paths:
        for name in imports(path):
            assert name[0] != "fastnerf", path
            assert path.stem.endswith("_triton") or "triton" not in ".".join(name), path
