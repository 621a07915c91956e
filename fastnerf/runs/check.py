"""Letting the card decide which kernels run: tried once in child processes, and remembered.

Triton and ptxas have had wrong-code faults on particular versions and GPUs, and an illegal access ruins a
process's use of its GPU for good. `fastnerf.training.trial` is the child; docs/gpu.md says what it compares.
"""

import hashlib
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from importlib import import_module
from pathlib import Path
from typing import Literal

import filelock
import torch

import fastnerf_kernels
from fastnerf.config import Config, SceneConfig
from fastnerf.core import distributed, requirements
from fastnerf.core.backend import Backend
from fastnerf.core.cameras import Cameras
from fastnerf.core.errors import UserError
from fastnerf.core.files import atomic
from fastnerf.core.space import Space
from fastnerf.models.select import model_class

log = logging.getLogger(__name__)
CHILD = "fastnerf.training.trial"
# Settings that do not change which kernels compile. Any other does, until it is listed here.
NEUTRAL = {x.name for x in fields(SceneConfig)} | {"steps", "seconds", "batch_rays", "seed", "grid"}
NEUTRAL |= {"device", "precision", "learning_rate"}


@dataclass(frozen=True)
class Job:
    """What a child is to try."""

    settings: dict  # fields of `Config`
    space: str  # its kind
    lens: bool  # whether the cameras distort
    device: str
    tiling: tuple[int, ...] = ()
    timed: bool = False


@dataclass(frozen=True)
class Verdict:
    # Neither of the last two is remembered. A busy GPU admits one process at a time.
    outcome: Literal["passed", "failed", "interrupted", "busy"]
    reason: str = ""
    seconds: float = 0.0  # a step, if it was timed
    figures: list[str] = field(default_factory=list)


def checked(backend: Backend, config: Config, space: Space, cameras: Cameras | None) -> Backend:
    """The backend with the fastest tiling that is right on its card; if there is none, with PyTorch."""
    return _first(backend, _ranked(backend, config, space, cameras))


def agreed(backend: Backend, config: Config, space: Space, cameras: Cameras) -> Backend:
    """Likewise, and the same in every process. All must call it."""
    first, *others = distributed.collect([_ranked(backend, config, space, cameras)])
    common = [tiling for tiling in first if all(tiling in other for other in others)]
    if first and not common:
        log.warning("Using PyTorch instead of the Triton kernels: they failed on another process's GPU.")
    return _first(backend, common)


def _first(backend: Backend, tilings: list[tuple[int, ...]]) -> Backend:
    return replace(backend, tiling=tilings[0]) if tilings else replace(backend, fused=False)


def _ranked(backend: Backend, config: Config, space: Space, cameras: Cameras | None) -> list[tuple[int, ...]]:
    """The tilings that may run, fastest first."""
    if not (backend.fused and backend.gpu):
        return [()] * backend.fused  # Triton's interpreter compiles nothing
    settings = {name: value for name, value in asdict(config).items() if name not in NEUTRAL}
    lens = cameras is not None and cameras.distortion is not None
    tilings = model_class(config).tilings(backend)
    jobs = [Job(settings, space.kind, lens, str(backend.device), x, len(tilings) > 1) for x in tilings]
    path = _cache_file(jobs)
    with _one_at_a_time(path):
        if not (verdicts := _recall(path, len(jobs))):
            log.info("Compiling and checking the kernels for this GPU, once. It takes up to a minute.")
            verdicts = run_children(jobs)
            for index, job in enumerate(jobs):
                if verdicts[index].outcome == "interrupted" and len(jobs) > 1:  # memory may suffice for one
                    verdicts[index] = run_children([job])[0]
            _remember(path, verdicts)
    results = dict(zip(tilings, verdicts))
    for tiling, verdict in results.items():
        summary = f"{verdict.outcome} {verdict.reason or f'{1000 * verdict.seconds:.3f} ms a step'}"
        for line in (*verdict.figures, summary):
            log.debug("Tiling %s: %s", tiling, line)
    if passed := [tiling for tiling in tilings if results[tiling].outcome == "passed"]:
        return sorted(passed, key=lambda tiling: results[tiling].seconds)
    verdict = results.get((), verdicts[0])
    if verdict.outcome == "busy":
        log.warning("Using the default kernels unchecked: this GPU admits no second process to check them.")
        return [()]
    again = f"Delete {path} to check again." if os.path.isfile(path) else "The next run checks again."
    log.warning("Using PyTorch instead of the Triton kernels: %s. %s", verdict.reason.rstrip("."), again)
    return []


def run_children(jobs: list[Job]) -> list[Verdict]:
    """Side by side. Each child ends itself if it hangs."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with ExitStack() as stack:
        try:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fastnerf-check-")))
            children = {}
            for index, job in enumerate(jobs):
                result = folder / f"{index}.json"
                command = [sys.executable, "-P", "-m", CHILD, json.dumps(asdict(job)), str(result)]
                output = stack.enter_context(result.with_suffix(".log").open("wb"))
                children[result] = child = stack.enter_context(
                    subprocess.Popen(
                        command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment
                    )
                )
                stack.callback(child.kill)
            return [_verdict(child.wait(), result) for result, child in children.items()]
        except OSError as error:
            return [Verdict("interrupted", f"their check could not run ({error})")] * len(jobs)


def _verdict(status: int, result: Path) -> Verdict:
    if result.exists():
        return Verdict(**json.loads(result.read_bytes()))
    lines = result.with_suffix(".log").read_text(errors="replace").strip().splitlines()
    if -status == signal.SIGALRM:
        return Verdict("failed", "their check hung", figures=lines)
    crashed = -status in (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
    cause = signal.strsignal(-status) if status < 0 else lines[-1][:200] if lines else f"status {status}"
    return Verdict("failed" if crashed else "interrupted", f"their check stopped ({cause})", figures=lines)


def _cache_file(jobs: list[Job]) -> Path:
    device, driver = torch.device(jobs[0].device), Path("/proc/driver/nvidia/version")
    card = torch.cuda.get_device_properties(device)
    facts = [
        (torch.cuda.get_device_name(device), card.major, card.minor, card.multi_processor_count),
        (requirements.driver_cuda(), os.access(driver, os.R_OK) and driver.read_text()),
        (torch.__version__, torch.version.cuda, import_module("triton").__version__),
        sorted(x for x in os.environ.items() if x[0].startswith("TRITON_") and "CACHE" not in x[0]),
        [replace(job, device="") for job in jobs],  # cards of one kind share a verdict
    ]
    key = hashlib.sha256(repr(facts).encode())
    for package in (Path(fastnerf_kernels.__file__).parent, Path(__file__).parents[1]):
        for source in sorted(package.rglob("*.py")):
            key.update(source.read_bytes())
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "fastnerf", f"kernels-{key.hexdigest()[:20]}.json")


@contextmanager
def _one_at_a_time(path: Path) -> Iterator[None]:
    """Processes that start together wait for the first one's verdict, if the folder can hold a lock."""
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(path.with_suffix(".lock")))
        yield


def _recall(path: Path, count: int) -> list[Verdict]:
    with suppress(OSError, ValueError, TypeError):
        verdicts = [Verdict(**entry) for entry in json.loads(path.read_bytes())]
        kinds = {(type(x.reason), type(x.seconds), type(x.figures)) for x in verdicts}
        if len(verdicts) == count and kinds == {(str, float, list)} and _lasting(verdicts):
            return verdicts
    return []


def _remember(path: Path, verdicts: list[Verdict]) -> None:
    if _lasting(verdicts):
        with suppress(UserError), atomic(path) as partial:
            partial.write_text(json.dumps([asdict(verdict) for verdict in verdicts], indent=1))


def _lasting(verdicts: list[Verdict]) -> bool:
    return all(verdict.outcome in ("passed", "failed") for verdict in verdicts)
