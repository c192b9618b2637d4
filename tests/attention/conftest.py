import pytest

from pallas_kernels.ops.attention import xla_path


@pytest.fixture
def small_blocks(monkeypatch):
    """Gives the XLA path the edges of the kernels' smallest tiles, so that short sequences cross them."""
    monkeypatch.setattr(xla_path, "_BLOCKS", (64,))


@pytest.fixture
def implementation(request, small_blocks):
    """Set by `problems.on_paths`."""
    return request.getfixturevalue("mosaic") if request.param == "mosaic" else request.param
