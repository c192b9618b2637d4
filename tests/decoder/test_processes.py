"""Checkpoints and adapters under `jax.distributed`."""

import os
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

from tests.project.checkout import ROOT

pytestmark = [pytest.mark.cpu, pytest.mark.exhaustive]


def test_two_processes_load_save_and_fail_together(saved, tmp_path):
    shutil.copytree(saved("llama")[1], tmp_path / "base")
    (tmp_path / "a file").touch()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # The limit on a file's size that the processes set must not meet a log or a compilation cache.
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    options = {"cwd": ROOT, "env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = [sys.executable, "-m", "tests.decoder.two_processes", str(port)]
    processes = [subprocess.Popen([*command, str(index), tmp_path], **options) for index in range(2)]
    try:
        outputs = [process.communicate(timeout=240)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], "\n".join(outputs)
    base, copy = (safetensors.numpy.load_file(tmp_path / name / "model.safetensors") for name in ("base", "copy"))
    np.testing.assert_equal(copy, base)
    assert not list(tmp_path.rglob(".saving-*"))
