import pytest

from pallas_kernels.mosaic.attention.wide import chunks
from pallas_kernels.ops.attention import xla_path


@pytest.fixture
def small_blocks(monkeypatch):
    """Gives the XLA path the edges of the kernels' smallest tiles, and wide heads their shortest chunks."""
    monkeypatch.setattr(xla_path, "_BLOCKS", (64,))
    monkeypatch.setattr(chunks, "_LEAST_ROWS", 0)


@pytest.fixture
def implementation(request, small_blocks):
    """Set by `problems.on_paths`."""
    if request.param != "xla":
        request.getfixturevalue("mosaic")
    return request.param
