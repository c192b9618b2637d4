import pytest

from tests.support import kernels

torch = pytest.importorskip("torch")


@pytest.fixture
def device():
    return "cuda" if kernels.on_gpu() else "cpu"


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def randn(device):
    """Makes random leaf tensors that require a gradient."""

    def make(*shape, dtype=torch.float32, scale=1.0):
        return (torch.randn(shape) * scale).to(device, dtype).requires_grad_()

    return make


@pytest.fixture
def crossings(monkeypatch):
    """The tensors of each launch."""
    exchange = pytest.importorskip("interop.bridge.exchange")
    seen, import_tensors = [], exchange.import_tensors
    monkeypatch.setattr(
        exchange, "import_tensors", lambda tensors, s: seen.append(tensors) or import_tensors(tensors, s)
    )
    return seen
