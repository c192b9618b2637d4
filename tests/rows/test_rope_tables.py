import jax
import numpy as np
import pytest

import pallas_kernels as pk

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CONTEXT = {"original_max_position_embeddings": 2048}
YARN = {"rope_type": "yarn", "factor": 4.0, **CONTEXT}
PER_PAIR = {"short_factor": np.linspace(1, 2, 32).tolist(), "long_factor": np.linspace(1, 9, 32).tolist()}
LONGROPE = {"rope_type": "longrope", "factor": 4.0, **PER_PAIR, **CONTEXT}


@pytest.mark.cpu
@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 8.0},
        LLAMA3 | CONTEXT,
        YARN,
        YARN | {"beta_fast": 16.0, "beta_slow": 2.0, "truncate": False},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
        YARN | {"attention_factor": 1.5},
        {"rope_type": "dynamic", "factor": 3.0},
        LONGROPE,
        LONGROPE | {"attention_factor": 0.9, "original_max_position_embeddings": 9001},
        {"rope_type": "proportional", "partial_rotary_factor": 0.3, "factor": 2.0},
    ],
)
def test_matches_transformers_on_packed_positions(scaling):
    torch = pytest.importorskip("torch")
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    parameters = scaling | {"rope_theta": 50000.0}
    config = llama.LlamaConfig(head_dim=64, max_position_embeddings=8192, rope_parameters=parameters)
    positions = np.array([[0, 1, 2, 0, 1], [300, 0, 4000, 4001, 9000]])
    expected = llama.LlamaRotaryEmbedding(config)(torch.zeros(1), torch.from_numpy(positions))
    given = config.rope_parameters | {"max_position_embeddings": 8192}
    actual = jax.jit(lambda p: pk.rope_tables(p, 64, theta=50000.0, scaling=given))(positions)
    # Both round each frequency to float32, so an angle's last place grows with its position.
    assert np.all(np.abs(np.array(actual) - np.array(expected)) <= 1e-6 + 3e-7 * positions[..., None])


@pytest.mark.quick
def test_angles_are_float32():
    cos, sin = jax.device_get(pk.rope_tables([256, 257, 4095], 128))
    assert cos.dtype == sin.dtype == np.float32
    np.testing.assert_allclose([cos[0, 0], cos[1, 0], cos[2, 1]], [-0.0398, 0.8193, -0.7424], atol=2e-4)
    np.testing.assert_array_equal(sin[:, :64], sin[:, 64:])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rotary_dim": 7}, ValueError, "rotary_dim=7"),
        ({"theta": 0}, ValueError, "theta=0"),
        ({"positions": np.ones(2, np.float16)}, TypeError, "positions has dtype float16"),
        ({"scaling": 2.0}, TypeError, "must be a dict"),
        ({"scaling": {"factor": 2.0}}, ValueError, r"scaling\['rope_type'\]=None"),
        ({"scaling": {"type": "axial"}}, ValueError, "'axial' is unknown"),
        ({"scaling": {"type": "dynamic", "factor": 2.0}}, ValueError, r"\['max_position_embeddings'\]=None"),
        ({"scaling": LONGROPE}, ValueError, "a list of 4 numbers"),
        ({"scaling": {"type": "proportional", "partial_rotary_factor": 2}}, ValueError, "from 0 to 1"),
        ({"scaling": LLAMA3}, ValueError, "original_max_position_embeddings"),
        ({"scaling": YARN | {"beta": 3}}, ValueError, r"holds \['beta'\]"),
        ({"scaling": YARN | {"rope_theta": 1e6}}, ValueError, "pass that value as theta"),
        ({"implementation": "mosaic"}, ValueError, "too small"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        pk.rope_tables(**{"positions": [0, 1], "rotary_dim": 8, **options})
