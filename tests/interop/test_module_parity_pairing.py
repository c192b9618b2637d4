"""How `check_module_parity` pairs parameters: names, layouts, ties and mappings."""

import jax
import jax.numpy as jnp
import pytest
import torch
from flax import nnx
from torch import nn

import flax_modules
from interop import ParityError, check_module_parity, reference
from tests.interop.test_module_parity import failure
from tests.support.sweeps import sweep

pytestmark = pytest.mark.cpu


def channels_last(module, x):
    return jnp.moveaxis(module(jnp.moveaxis(x, 1, -1)), -1, 1)


def with_statistics(norm):
    norm.running_mean.normal_()
    norm.running_var.uniform_(1, 2)
    return norm


# The two modules, the input's shape, and how Flax's is called.
LAYERS = {
    "square linear": lambda rngs: (nnx.Linear(4, 4, rngs=rngs), nn.Linear(4, 4), (3, 4), None),
    "heads out": lambda rngs: (
        nnx.LinearGeneral(6, (2, 3), rngs=rngs),
        nn.Linear(6, 6),
        (5, 6),
        lambda module, x: module(x).reshape(5, 6),
    ),
    "heads in": lambda rngs: (
        nnx.LinearGeneral((2, 3), 4, axis=(1, 2), rngs=rngs),
        nn.Linear(6, 4),
        (5, 6),
        lambda module, x: module(x.reshape(5, 2, 3)),
    ),
    "convolutions and batch norm": lambda rngs: (
        nnx.Sequential(
            nnx.Conv(4, 4, (2, 2), padding="VALID", feature_group_count=2, rngs=rngs),
            nnx.BatchNorm(4, rngs=rngs),
            nnx.relu,
            nnx.ConvTranspose(4, 4, (2, 2), padding="VALID", rngs=rngs),
        ),
        nn.Sequential(
            nn.Conv2d(4, 4, 2, groups=2),
            with_statistics(nn.BatchNorm2d(4)),
            nn.ReLU(inplace=True),
            nn.ConvTranspose2d(4, 4, 2),
        ),
        (2, 4, 5, 5),
        channels_last,
    ),
    "transposed kernel": lambda rngs: (
        nnx.ConvTranspose(2, 3, (3,), padding="VALID", transpose_kernel=True, rngs=rngs),
        nn.ConvTranspose1d(2, 3, 3),
        (2, 2, 5),
        channels_last,
    ),
    "padded head": lambda rngs: (flax_modules.LMHead(33, 12, rngs=rngs), reference.LMHead(33, 12), (5, 12), None),
    "gated MLP": lambda rngs: (flax_modules.GatedMLP(8, 12, rngs=rngs), reference.GatedMLP(8, 12), (5, 8), None),
}


@pytest.mark.parametrize("name", sweep(LAYERS, default=["heads out", "padded head"]))
def test_the_usual_layouts_need_no_mapping(name, randn, caplog):
    ours, theirs, shape, flax_fn = LAYERS[name](nnx.Rngs(0))
    differences = check_module_parity(ours, theirs, randn(*shape), flax_fn=flax_fn)
    gradients = [each for each in differences if each.name.startswith("gradient") and " at scale " not in each.name]
    assert len(gradients) == 1 + len(list(theirs.parameters()))
    assert not caplog.text


def abstract(build):
    return nnx.eval_shape(lambda: build(nnx.Rngs(0)))


def faults(*args, **options):
    return {each.name: each.fault for each in failure(*args, **options).differences}


def test_an_unpaired_parameter_is_an_error():
    plain, biased = (abstract(lambda rngs, b=b: nnx.Linear(4, 2, use_bias=b, rngs=rngs)) for b in (False, True))
    assert faults(plain, nn.Linear(4, 2)) == {"bias": "only PyTorch has it"}
    assert faults(biased, nn.Linear(4, 2, bias=False)) == {"bias": "only Flax has it"}
    assert faults(plain, nn.Linear(2, 4, bias=False)) == {
        "kernel": "its shape is (4, 2) in Flax, but weight, of shape (4, 2), gives (2, 4)"
    }


def test_padding_does_not_excuse_another_vocabulary():
    assert list(faults(abstract(lambda rngs: flax_modules.Embedding(33, 8, rngs=rngs)), nn.Embedding(32, 8))) == [
        "embedding"
    ]


def test_a_long_list_of_leftovers_shows_both_sides():
    ours = abstract(lambda rngs: nnx.Sequential(*(nnx.LayerNorm(2, rngs=rngs) for _ in range(8))))
    with pytest.raises(ParityError, match=r"(?s)only Flax has it.*20 more.*only PyTorch has it"):
        check_module_parity(ours, nn.ModuleDict({f"norm{i}": nn.LayerNorm(2) for i in range(8)}))


@pytest.mark.exhaustive
def test_ignored_parameters_need_no_partner(randn):
    ours = flax_modules.Linear(4, 4, lora_rank=2, rngs=nnx.Rngs(0))
    theirs = nn.Linear(4, 4)
    theirs.unused = nn.Linear(2, 2)
    assert set(faults(ours, theirs)) == {"lora_a", "lora_b", "unused.weight", "unused.bias"}
    assert check_module_parity(ours, theirs, randn(3, 4), ignore=["lora_a", "lora_b", "unused"])


class TinyLM(nnx.Module):
    def __init__(self, is_tied, rngs):
        self.embed = nnx.Embed(7, 4, rngs=rngs)
        if not is_tied:
            self.head = nnx.Linear(4, 7, use_bias=False, rngs=rngs)

    def __call__(self, ids):
        return getattr(self, "head", self.embed.attend)(jnp.tanh(self.embed(ids)))


class TorchLM(nn.Module):
    def __init__(self, is_tied):
        super().__init__()
        self.model, self.head = nn.ModuleDict({"embed": nn.Embedding(7, 4)}), nn.Linear(4, 7, bias=False)
        if is_tied:
            self.head.weight = self.model.embed.weight

    def forward(self, ids):
        return self.head(self.model.embed(ids).tanh())


def test_weights_must_be_tied_on_both_sides_or_neither():
    tied, untied = (abstract(lambda rngs, t=t: TinyLM(t, rngs)) for t in (True, False))
    assert check_module_parity(tied, TorchLM(True), torch.arange(7))
    assert faults(tied, TorchLM(False)) == {"head.weight": "only PyTorch has it"}
    assert "not tied in Flax" in faults(untied, TorchLM(True))["model.embed.weight"]


@pytest.mark.exhaustive
def test_copies_that_the_mapping_names_have_their_gradients_summed():
    ours, mapping = TinyLM(False, nnx.Rngs(0)), {"head.kernel": "model.embed.weight"}
    assert check_module_parity(ours, TorchLM(True), torch.arange(7), mapping=mapping)


@pytest.mark.exhaustive
def test_a_mapping_renames_layers_and_unpacks_weights(randn):
    """A key's bias has no gradient but rounding, which must raise no alarm."""
    options = {"param_dtype": jnp.bfloat16, "decode": False, "rngs": nnx.Rngs(0)}
    ours = nnx.Sequential(*(nnx.MultiHeadAttention(2, 8, **options) for _ in range(2)))
    theirs = nn.ModuleDict({"blocks": nn.ModuleList(nn.MultiheadAttention(8, 2, batch_first=True) for _ in range(2))})
    mapping = {"layers": "blocks", "layers.*.out": "blocks.*.out_proj"}
    for i, name in enumerate(["query", "key", "value"]):
        mapping[f"layers.*.{name}.kernel"] = "blocks.*.in_proj_weight", lambda w, i=i: w.chunk(3)[i].T.reshape(8, 2, 4)
        mapping[f"layers.*.{name}.bias"] = "blocks.*.in_proj_bias", lambda b, i=i: b.chunk(3)[i].reshape(2, 4)

    def torch_fn(module, x):
        for block in module.blocks:
            x, _ = block(x, x, x)
        return x

    case = ours, theirs.to(torch.bfloat16), randn(2, 5, 8, dtype=torch.bfloat16)
    assert "output of layers.1" in [
        each.name for each in check_module_parity(*case, mapping=mapping, torch_fn=torch_fn)
    ]


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto], ids=str)
def test_sharded_layers_stay_sharded(kind, randn):
    def call(module, x):
        if kind == jax.sharding.AxisType.Explicit:
            assert jax.typeof(module.layers[1].up_proj.kernel[...]).sharding.spec == jax.P(None, "model")
        return module(x)

    theirs = nn.Sequential(reference.RMSNorm(8), reference.GatedMLP(8, 12), reference.LMHead(33, 8))
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2)):
        rngs, x = nnx.Rngs(0), jax.device_put(randn(4, 8).detach().numpy(), jax.P("data"))
        ours = nnx.Sequential(
            flax_modules.RMSNorm(8, rngs=rngs),
            flax_modules.GatedMLP(8, 12, axis="model", rngs=rngs),
            flax_modules.LMHead(33, 8, parallel="vocab", gather_output=True, rngs=rngs),
        )
        assert check_module_parity(ours, theirs, x, flax_fn=call)
        theirs[0].eps = 1e-5
        assert failure(ours, theirs, x).layer == "layers.0"
