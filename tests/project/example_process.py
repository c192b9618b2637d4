"""Runs the example as one of several processes, which talk over loopback alone."""

import os
import resource

from examples import train
from tests.support import jax_internals

if __name__ == "__main__":
    if size := os.environ.get("LARGEST_FILE"):  # a write past it fails, as on a full disk
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(size), int(size)))
    with jax_internals.gloo_on_loopback():
        train.main()
