"""Two real processes, joined by jax.distributed on loopback, train as one device does."""

import contextlib
import os
import pathlib
import socket
import subprocess
import sys

import numpy as np
import pytest

from tests.sharding.meshes import make_mesh
from tests.sharding.trainer import train
from tests.support.accuracy import relative_error

pytestmark = pytest.mark.cpu


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


@pytest.mark.exhaustive
def test_two_processes_match_one(tmp_path):
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    command = [sys.executable, "-m", "tests.sharding.trainer", free_address()]
    with contextlib.ExitStack() as running:
        processes = []
        for process_id in range(2):
            arguments = [*command, str(process_id), str(tmp_path)]
            processes.append(subprocess.Popen(arguments, cwd=pathlib.Path(__file__).parents[2], env=environment))
            running.enter_context(processes[-1])
            running.callback(processes[-1].kill)
        expected = train(make_mesh("auto", (1, 1)))
        assert [process.wait(timeout=270) for process in processes] == [0, 0]

    assert expected[0][-1] < 0.9 * expected[0][0]
    for process_id in range(2):
        with np.load(tmp_path / f"{process_id}.npz") as saved:
            for ours, alone in zip(saved.values(), expected, strict=True):
                assert relative_error(ours, alone) < 1e-5
