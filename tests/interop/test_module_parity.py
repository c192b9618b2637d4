"""`check_module_parity` on small ports: right ones pass, and a planted fault is found in its layer."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn

from interop import ParityError, check_module_parity
from tests.support.sweeps import sweep

pytestmark = pytest.mark.cpu
WIDTH = 8


def exact_gelu(x):
    return jax.nn.gelu(x, approximate=False)


class TorchBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(WIDTH), nn.Dropout(0.5)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.drop(self.down(nn.functional.gelu(self.up(self.norm(x)))))


class Block(nnx.Module):
    def __init__(self, epsilon=1e-5, activation=exact_gelu, up=nnx.Linear, dtype=jnp.float32):
        options = {"param_dtype": dtype, "rngs": nnx.Rngs(0), "kernel_init": nnx.initializers.zeros}
        self.norm = nnx.LayerNorm(WIDTH, epsilon=epsilon, param_dtype=dtype, rngs=nnx.Rngs(0))
        self.drop, self.activation = nnx.Dropout(0.5, rngs=nnx.Rngs(0)), activation
        self.up, self.down = up(WIDTH, 2 * WIDTH, **options), nnx.Linear(2 * WIDTH, WIDTH, **options)

    def __call__(self, x):
        return x + self.drop(self.down(self.activation(self.up(self.norm(x)))))


class FrozenKernel(nnx.Linear):
    def __call__(self, x):
        return x @ jax.lax.stop_gradient(self.kernel[...]) + self.bias[...]


class DetachedInput(nnx.Linear):
    def __call__(self, x):
        return super().__call__(jax.lax.stop_gradient(x))


def after_a_projection(**changes):
    ours = nnx.Sequential(nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(0)), Block(**changes))
    return ours, nn.Sequential(nn.Linear(WIDTH, WIDTH), TorchBlock())


def failure(*args, **options):
    with pytest.raises(ParityError) as caught:
        check_module_parity(*args, **options)
    return caught.value


def test_a_right_port_passes_and_both_modules_are_left_alone(randn):
    ours, theirs, x = Block(), TorchBlock(), randn(2, 5, WIDTH)
    theirs.up.weight.grad = torch.ones_like(theirs.up.weight)
    theirs.down.bias.requires_grad_(False)
    our_state, their_state = jax.tree.leaves(ours), {name: value.clone() for name, value in theirs.state_dict().items()}
    random_state = torch.get_rng_state()

    with torch.inference_mode():
        names = [each.name for each in check_module_parity(ours, theirs, x)]

    outputs = [name for name in names if name.startswith("output") and "scale" not in name]
    assert outputs == ["output of norm", "output of up", "output of down", "output of drop", "output"]
    gradients = [name for name in names if name.startswith("gradient") and " at scale " not in name]
    assert len(gradients) == 1 + len(their_state)
    assert {"gradient of input 0", "gradient of up.kernel (up.weight in PyTorch)", "output at scale 8"} <= set(names)
    assert all(before is after for before, after in zip(our_state, jax.tree.leaves(ours), strict=True))
    assert (type(ours.up), ours.drop.deterministic, theirs.drop.training) == (nnx.Linear, False, True)
    torch.testing.assert_close(theirs.state_dict(), their_state, rtol=0, atol=0)
    assert (theirs.up.weight.grad == 1).all()
    assert (theirs.down.weight.grad, x.grad, theirs.down.bias.requires_grad) == (None, None, False)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_right_port_passes_in_half_precision(dtype, randn):
    theirs, x = TorchBlock().to(getattr(torch, dtype)), randn(2, 5, WIDTH, dtype=getattr(torch, dtype))
    assert check_module_parity(Block(dtype=jnp.dtype(dtype)), theirs, x)


FAULTS = {
    "epsilon": ({"epsilon": 1e-6}, "layers.1.norm", "(1.norm in PyTorch), with activations of size 0.001"),
    "gelu": ({"activation": jax.nn.gelu}, "layers.1", "between layers.1.up and layers.1.down"),
    "frozen kernel": ({"up": FrozenKernel}, "layers.1.up", "gradient of layers.1.up.kernel (1.up.weight in PyTorch)"),
    "detached activation": (
        {"activation": lambda x: exact_gelu(jax.lax.stop_gradient(x))},
        "layers.1",
        "where it uses the output of layers.1.up",
    ),
}


@pytest.mark.parametrize("fault", sweep(FAULTS, default=["epsilon"]))
def test_a_fault_is_named_in_its_layer(fault, randn):
    changes, layer, words = FAULTS[fault]
    error = failure(*after_a_projection(**changes), randn(2, 5, WIDTH, scale=4))
    assert error.layer == layer
    assert words in str(error)


@pytest.mark.exhaustive
def test_later_layers_are_judged_on_their_own_input(randn):
    error = failure(Block(epsilon=1.0), TorchBlock(), randn(2, 5, WIDTH))
    values = [each.name for each in error.differences if each.fault and not each.name.startswith("gradient")]
    assert values == ["output of norm", "output"]


def test_the_probes_find_what_the_given_scale_hides(randn):
    case = nnx.Sequential(jax.nn.gelu), nn.GELU(), randn(64, scale=0.01)
    assert check_module_parity(*case, scales=())
    assert "activations of size 1." in str(failure(*case))


@pytest.mark.exhaustive
def test_a_gradient_that_is_wrong_only_at_another_scale_is_found(randn):
    def softplus(x):
        return jnp.where(x > 20, x, jnp.log1p(jnp.exp(x)))

    error = failure(nnx.Sequential(softplus), nn.Softplus(), randn(64), scales=[100])
    assert [each.name for each in error.differences if each.fault] == ["gradient of input 0 at scale 100"]


@pytest.mark.exhaustive
def test_a_probe_may_leave_the_domain_and_leaves_masks_as_they_are(randn):
    ours, x, mask = nnx.Sequential(), torch.rand(16) / 2, torch.tensor([0.0, 1.0] * 8)
    assert check_module_parity(
        ours,
        nn.Identity(),
        x,
        mask,
        flax_fn=lambda _, x, mask: jnp.where(mask > 0.5, jnp.log1p(-x), 0),
        torch_fn=lambda _, x, mask: torch.where(mask != 0, torch.log1p(-x), 0),
    )


def test_only_a_parameter_that_pytorch_freezes_may_have_its_gradient_stopped(randn):
    ours, theirs = FrozenKernel(4, 4, rngs=nnx.Rngs(0)), nn.Linear(4, 4)
    assert failure(ours, theirs, randn(3, 4)).layer == ""
    theirs.weight.requires_grad_(False)
    assert check_module_parity(ours, theirs, randn(3, 4))


class Twice(nnx.Module):
    def __init__(self, **changes):
        self.block = Block(**changes)

    def __call__(self, x):
        run = jax.jit(nnx.remat(lambda block, x: block(x)))
        return run(self.block, run(self.block, x))


class TorchTwice(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = TorchBlock()

    def forward(self, x):
        return self.block(torch.utils.checkpoint.checkpoint(self.block, x, use_reentrant=False))


def test_a_layer_may_run_twice_and_inside_transforms(randn):
    names = [each.name for each in check_module_parity(Twice(), TorchTwice(), randn(5, WIDTH))]
    assert {"output of block.up, call 0", "output of block.up, call 1"} <= set(names)
    error = failure(Twice(up=DetachedInput), TorchTwice(), randn(5, WIDTH), scales=())
    assert error.layer == "block.up"
    assert "gradient of the input of block.up, call 1" in str(error)


class Scanned(nnx.Module):
    def __init__(self, **changes):
        self.layers = jax.tree.map(lambda leaf: jnp.stack([leaf] * 3), Block(**changes))

    def __call__(self, x):
        return jax.lax.scan(lambda x, block: (block(x), None), x, self.layers)[0]


@pytest.mark.exhaustive
def test_a_scanned_stack_is_paired_with_numbered_layers(randn):
    theirs = nn.ModuleDict({"layers": nn.Sequential(*(TorchBlock() for _ in range(3)))})
    options = {"torch_fn": lambda module, x: module.layers(x)}
    assert check_module_parity(Scanned(), theirs, randn(5, WIDTH), **options)
    theirs.layers[2].norm.eps = 1e-6
    assert "in layers.norm (layers.2.norm in PyTorch)" in str(failure(Scanned(), theirs, randn(5, WIDTH), **options))


@pytest.mark.exhaustive
def test_a_layer_with_another_boundary_is_left_out_with_a_warning(randn, caplog):
    class Branch(Block):
        def __call__(self, x):
            return super().__call__(x) - x

    with caplog.at_level(logging.WARNING, "interop"):
        differences = check_module_parity(
            nnx.Sequential(Branch()), nn.Sequential(TorchBlock()), randn(5, WIDTH), flax_fn=lambda m, x: x + m(x)
        )
    assert "not compared: layers.0." in caplog.text
    assert "output of layers.0.down" in [each.name for each in differences]


@pytest.mark.exhaustive
def test_a_layer_that_leaves_its_factor_to_the_caller_is_probed_and_not_blamed():
    class Scaled(nn.Embedding):
        def forward(self, ids):
            return 3 * super().forward(ids)

    def flax_fn(module, ids):
        return module.layers[1](3 * module.layers[0](ids))

    theirs = nn.Sequential(Scaled(5, WIDTH), nn.RMSNorm(WIDTH, 1e-6))
    for epsilon in 1e-5, 1.0:
        ours = nnx.Sequential(
            nnx.Embed(5, WIDTH, rngs=nnx.Rngs(0)), nnx.RMSNorm(WIDTH, epsilon=epsilon, rngs=nnx.Rngs(0))
        )
        assert failure(ours, theirs, torch.arange(5), flax_fn=flax_fn).layer == "layers.1"


@pytest.mark.exhaustive
def test_inputs_may_be_arrays_pytrees_and_constants():
    def call(module, batch, power):
        return {"y": module(batch["x"]) ** power, "ids": batch["ids"] + 1}

    batch = {"x": np.random.default_rng(0).normal(size=(3, 4)), "ids": jnp.arange(3)}
    pair = nnx.Linear(4, 2, rngs=nnx.Rngs(0)), nn.Linear(4, 2)
    names = [each.name for each in check_module_parity(*pair, batch, 2, flax_fn=call, torch_fn=call, scales=())]
    assert names[:3] == ["output['ids']", "output['y']", "gradient of input 0['x']"]
    assert "Choose the outputs" in str(failure(*pair, batch["x"], flax_fn=lambda m, x: (m(x), x)))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"scales": [0]}, ValueError, "scales="),
        ({"scales": 2.0}, ValueError, "scales="),
        ({"tolerance": -1}, ValueError, "tolerance="),
        ({"wrt": [1]}, ValueError, "wrt="),
        ({"flax_fn": "loss"}, TypeError, "flax_fn='loss'"),
        ({"ignore": "norm"}, TypeError, "list of paths"),
        ({"ignore": ["nrom"]}, ValueError, "'nrom', which is no path"),
        ({"mapping": ["up"]}, TypeError, "pass a dict"),
        ({"mapping": {"up.weight": "up.kernel"}}, ValueError, "keys are Flax's paths"),
        ({"mapping": {"up": 3}}, TypeError, "map a path to a path"),
        ({"mapping": {"up": "*"}}, ValueError, "more [*] than its key"),
        ({"mapping": {"up": ("up.weight", torch.t)}}, ValueError, "must name a parameter"),
        ({"mapping": {"up.kernel": ("fc.weight", torch.t)}}, ValueError, "'fc.weight', which PyTorch's module lacks"),
        ({"mapping": {"up.kernel": ("up.weight", len)}}, TypeError, "must return a tensor"),
    ],
)
def test_bad_options_are_refused(options, error, words):
    with pytest.raises(error, match=words):
        check_module_parity(Block(), TorchBlock(), torch.ones(WIDTH), **options)


def test_bad_modules_are_refused():
    with pytest.raises(TypeError, match=r"pass an nnx\.Module first"):
        check_module_parity(TorchBlock(), Block())
    with pytest.raises(TypeError, match="torch_module is a function"):
        check_module_parity(Block(), exact_gelu)
    with pytest.raises(ValueError, match="has no values yet"):
        check_module_parity(Block(), TorchBlock().to("meta"))


@pytest.mark.parametrize("shape", [(0, 4), (3, 0)])
def test_an_empty_input_is_refused(shape):
    with pytest.raises(ValueError, match=r"input 0 has shape .* nothing is compared"):
        check_module_parity(nnx.Sequential(nnx.relu), torch.nn.Sequential(torch.nn.Tanh()), torch.zeros(shape))
