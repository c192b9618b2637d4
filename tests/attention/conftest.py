import pytest

from pallas_kernels.ops.attention import paths, xla_path


@pytest.fixture
def small_blocks(monkeypatch):
    """Gives the XLA path the edges of the kernels' smallest tiles, so that short sequences cross them."""
    monkeypatch.setattr(xla_path, "_BLOCKS", (64,))


@pytest.fixture
def implementation(implementation, small_blocks):
    if implementation not in paths._PASSES:
        pytest.skip("attention has no kernel")
    return implementation
