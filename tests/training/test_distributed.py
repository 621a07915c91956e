"""Two gloo processes on loopback."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager

import torch

import fastnerf
from fastnerf.core import distributed, peers
from fastnerf.runs import format as runs
from tests.training.test_step import trainer


@contextmanager
def two_processes(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    shared |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    with ExitStack() as stack:
        processes = []
        for rank in "01":
            command = [sys.executable, "-m", __name__, *map(str, arguments)]
            processes.append(stack.enter_context(subprocess.Popen(command, env=shared | {"RANK": rank})))
            stack.callback(processes[-1].kill)
        yield processes


def gradients(scene):
    """Without the lottery among faint samples, which each process holds for itself."""
    training = trainer(fastnerf.load_scene(scene), steps=1, batch_rays=64)
    training.model.options = training.model.options._replace(cutoff=0)
    return training.optimizer.gradients(training.loss(training.batches.draw()))


def test_gradients_equal_one_processs(scene, tmp_path):
    with two_processes("gradients", scene, tmp_path) as processes:
        assert [process.wait(120) for process in processes] == [0, 0]
    for rank in range(2):
        for shared, alone in zip(torch.load(tmp_path / f"{rank}.pt"), gradients(scene), strict=True):
            assert (shared - alone).norm() < 2e-3 * alone.norm()


def test_a_killed_rank_leaves_a_run_that_resumes(scene, tmp_path, capfd):
    command = "fit", scene, "--out", tmp_path / "run", "--batch-rays", 32, "--resume", "--steps"
    with two_processes(*command, 9999) as processes:
        while not (tmp_path / "run" / runs.MODEL).exists():
            assert processes[0].poll() is None
            time.sleep(0.05)
        processes[1].kill()
        assert processes[0].wait(120) == 1
    assert f"error: {peers.GONE}\n" in capfd.readouterr().err
    step = fastnerf.load(tmp_path / "run").step
    with two_processes(*command, step + 3) as processes:
        assert [process.wait(120) for process in processes] == [0, 0]
    assert fastnerf.load(tmp_path / "run").step == step + 3


def test_a_rank_that_dies_while_it_is_sent_to_strands_nobody(capfd):
    with two_processes("freeze") as processes:
        assert processes[0].wait(120) == 1
    assert f"error: {peers.GONE}\n" in capfd.readouterr().err


def test_a_slow_rank_is_waited_for_and_one_that_has_finished_is_not_missed():
    with two_processes("dawdle") as processes:
        assert [process.wait(120) for process in processes] == [0, 0]


def freeze():
    """The second process asks for more than a socket holds, and is killed before it has read it."""
    pid = distributed.collect([os.getpid()])[1]
    if distributed.rank() == 0:
        time.sleep(1)
        os.kill(pid, signal.SIGSTOP)
        threading.Timer(1, os.kill, (pid, signal.SIGKILL)).start()
    with peers.needed():
        torch.distributed.broadcast(torch.zeros(2**24), 0)


def dawdle():
    distributed.on_first(lambda: time.sleep(10 * peers.PATIENCE))
    if distributed.rank() == 0:
        while not peers._any_gone():
            time.sleep(peers.PATIENCE)
        time.sleep(10 * peers.PATIENCE)


if __name__ == "__main__":
    from pathlib import Path

    from fastnerf import cli
    from fastnerf.training import records

    if sys.argv[1] == "fit":
        records.SAVE_SECONDS = 0
        cli.main(sys.argv[1:])
    elif sys.argv[1] == "gradients":
        distributed.start()
        torch.save(gradients(Path(sys.argv[2])), Path(sys.argv[3], f"{distributed.rank()}.pt"))
    else:
        peers.PATIENCE = 0.2
        distributed.start()
        try:
            globals()[sys.argv[1]]()
        except fastnerf.UserError as error:
            sys.exit(f"error: {error}")
