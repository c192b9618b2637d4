"""Makes the processes of `jax.distributed` fail together, so that none is left waiting for another."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

# The other processes raise the first of these that the failure is an instance of.
_KINDS = (FileNotFoundError, FileExistsError, OSError, ValueError, TypeError, Exception)


def is_writer() -> bool:
    return jax.process_index() == 0


def gathered(value: Any) -> list[Any]:
    """Each process's `value`, which JSON must be able to hold. Every process must call it."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value).encode()
    longest = multihost_utils.process_allgather(np.int32(len(text))).max()
    rows = multihost_utils.process_allgather(np.frombuffer(text.ljust(longest), np.uint8))
    return [json.loads(row.tobytes()) for row in rows]


@contextlib.contextmanager
def together(enabled: bool = True) -> Iterator[None]:
    """Waits for every process to end the block, and raises in all if any raised. The block must run no collective."""
    if not enabled:
        yield
        return
    try:
        yield
    except Exception as error:
        gathered([next(index for index, kind in enumerate(_KINDS) if isinstance(error, kind)), str(error)])
        raise
    for process, failure in enumerate(gathered(None)):
        if failure is not None:
            raise _KINDS[failure[0]](f"Process {process} failed: {failure[1]}")
