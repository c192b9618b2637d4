import collections
import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import NamedSharding, PartitionSpec

from interop import to_jax, to_torch
from tests.support import kernels

DTYPES = [
    *("bool", "uint8", "int8", "int16", "int32", "uint32", "float16", "bfloat16", "float32", "complex64"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"),
]
COPIED_VIEWS = {
    "every second column": lambda t: t[:, ::2],
    "half of a packed pair": lambda t: t.chunk(2, dim=1)[0],
    "expanded": lambda t: t[:1].expand(3, -1),
    "misaligned": lambda t: t[:1, 1:].contiguous(),
    "overlapping": lambda t: t.view(-1).unfold(0, 4, 2),
    "negated": lambda t: torch.complex(t, t).conj().imag,
    "conjugated": lambda t: torch.complex(t, t).conj(),
}
SHARED_VIEWS = {
    "contiguous": lambda t: t,
    "transposed": lambda t: t.T,
    "permuted with an axis of one": lambda t: t.view(2, 1, 6, 3).permute(3, 1, 2, 0),
    "one row": lambda t: t[:1],
    "scalar": lambda t: t[0, 0],
}
copy_in_jax = jax.jit(lambda array: array * 1)


def numbers(device):
    return torch.arange(36.0, device=device).view(6, 6)


def values(tensor):
    return tensor.detach().cpu().resolve_conj().resolve_neg().numpy()


@pytest.mark.quick
@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_crosses_both_ways_at_the_same_address(name, device):
    tensor = torch.tensor([1.0, 2.0, 4.0]).to(getattr(torch, name)).to(device)
    array = to_jax(tensor, copy=False)
    back = to_torch(array, copy=False)
    assert array.dtype == jnp.dtype(name)
    assert back.dtype == tensor.dtype
    np.testing.assert_array_equal(np.asarray(array), np.array([1, 2, 4]).astype(array.dtype))
    assert array.unsafe_buffer_pointer() == tensor.data_ptr() == back.data_ptr()


@pytest.mark.parametrize("view", SHARED_VIEWS)
def test_dense_views_are_shared(view, device):
    tensor = SHARED_VIEWS[view](numbers(device))
    array = to_jax(tensor, copy=False)
    assert array.unsafe_buffer_pointer() == tensor.data_ptr()
    np.testing.assert_array_equal(array, values(tensor))
    np.testing.assert_array_equal(copy_in_jax(array), values(tensor))
    assert torch.equal(to_torch(array), tensor)


@pytest.mark.parametrize("view", COPIED_VIEWS)
def test_other_views_are_copied_or_refused(view, device):
    tensor = COPIED_VIEWS[view](numbers(device))
    np.testing.assert_array_equal(copy_in_jax(to_jax(tensor)), values(tensor))
    with pytest.raises(ValueError, match=r"cannot be shared with JAX, because .* copy=None"):
        to_jax(tensor, copy=False)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 9)), max_size=4), st.sampled_from([0, 1, 16]))
def test_any_strides_give_the_right_values(axes, offset):
    memory = torch.arange(128.0, device="cuda" if kernels.on_gpu() else "cpu")
    tensor = memory.as_strided([size for size, _ in axes], [stride for _, stride in axes], offset)
    array = to_jax(tensor)
    np.testing.assert_array_equal(array, values(tensor))
    assert torch.equal(to_torch(array), tensor)


def test_empty_tensors_keep_their_shape_dtype_and_device(device):
    tensor = torch.empty(0, 3, dtype=torch.bfloat16, device=device)
    back = to_torch(to_jax(tensor, copy=False), copy=False)
    assert (back.shape, back.dtype, back.device) == (tensor.shape, tensor.dtype, tensor.device)


def test_a_parameter_is_shared_and_still_requires_its_gradient(device):
    parameter = torch.nn.Parameter(numbers(device))
    assert to_jax(parameter).unsafe_buffer_pointer() == parameter.data_ptr()
    assert parameter.requires_grad


def test_copies_are_independent_in_both_directions(device):
    tensor = numbers(device)
    array = to_jax(tensor, copy=True)
    tensor.zero_()
    to_torch(array, copy=True).zero_()
    np.testing.assert_array_equal(array, np.arange(36.0).reshape(6, 6))


def test_donating_a_shared_array_leaves_the_tensor_alone(device):
    tensor = numbers(device)
    increment = jax.jit(lambda array: array + 1, donate_argnums=0)
    assert torch.equal(to_torch(increment(to_jax(tensor, copy=True))), numbers(device) + 1)
    # XLA either refuses the donation or works on a copy.
    with contextlib.suppress(ValueError, jax.errors.JaxRuntimeError):
        assert torch.equal(to_torch(increment(to_jax(tensor))), numbers(device) + 1)
    assert torch.equal(tensor, numbers(device))


def test_int64_is_narrowed_when_it_fits(device):
    tensor = torch.tensor([-(2**31), 2**31 - 1], device=device)
    assert to_jax(tensor).dtype == jnp.int32
    assert to_jax(tensor).tolist() == tensor.tolist()
    with pytest.raises(ValueError, match="32-bit mode"):
        to_jax(tensor, copy=False)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(2**31, torch.int64), (-(2**31) - 1, torch.int64), (2**32 + 7, torch.uint64), (2**63 + 1, torch.uint64)],
)
def test_integers_that_do_not_fit_are_refused(value, dtype, device):
    with pytest.raises(ValueError, match=rf"tensor\['ids'\] holds {value}, .* jax_enable_x64"):
        to_jax({"ids": torch.tensor([0, value], dtype=dtype, device=device)})


def test_64_bits_cross_unchanged_when_jax_allows_them(device):
    tensors = [torch.tensor([2**40], device=device), torch.tensor([1 + 2**-40], dtype=torch.float64, device=device)]
    with jax.enable_x64():
        assert [array.tolist() for array in to_jax(tensors, copy=False)] == [[2**40], [1 + 2**-40]]


def test_pytrees_keep_their_structure_and_other_leaves(device):
    tree = collections.OrderedDict(b=[numbers(device), None], a=("text", 3))
    arrays = to_jax(tree)
    back = to_torch(arrays)
    assert isinstance(arrays["b"][0], jax.Array)
    assert (list(back), back["a"], back["b"][1]) == (["b", "a"], ("text", 3), None)
    assert torch.equal(back["b"][0], tree["b"][0])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.ones(2, dtype=torch.float64), "jax_enable_x64"),
        (lambda: torch.eye(2).to_sparse(), "to_dense"),
        (lambda: torch.ones(2, device="meta"), "device meta"),
        (lambda: torch.empty(2, dtype=torch.float4_e2m1fn_x2), "view it as uint8"),
        (lambda: torch.nested.nested_tensor([torch.ones(2)], layout=torch.jagged), "plain tensor"),
    ],
)
def test_tensors_that_cannot_cross_name_the_remedy(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        to_jax(make())


@pytest.mark.quick
def test_a_tensor_whose_memory_was_freed_is_refused(device):
    whole = numbers(device)
    views = whole, whole[1:]
    whole.untyped_storage().resize_(0)
    for view in views:
        with pytest.raises(ValueError, match="has been freed"):
            to_jax(view)


def test_arrays_that_cannot_cross_name_the_remedy():
    with pytest.raises(TypeError, match="key_data"):
        to_torch(jax.random.key(0))
    with pytest.raises(TypeError, match="outside jit"):
        jax.eval_shape(to_torch, np.ones(2))
    with pytest.raises(TypeError, match="copy='no'"):
        to_torch([], copy="no")


@pytest.mark.cpu
@pytest.mark.parametrize("spec", [PartitionSpec("d", "t"), PartitionSpec(None, "t"), PartitionSpec()])
def test_sharded_arrays_are_gathered(spec):
    mesh = jax.make_mesh((2, 4), ("d", "t"))
    whole = np.arange(32.0, dtype=np.float32).reshape(4, 8)
    array = jax.device_put(whole, NamedSharding(mesh, spec))
    np.testing.assert_array_equal(to_torch(array), whole)
    with jax.set_mesh(mesh):
        np.testing.assert_array_equal(to_torch(array), whole)
        np.testing.assert_array_equal(to_jax(torch.from_numpy(whole)), whole)
    if array.is_fully_replicated:
        np.testing.assert_array_equal(to_torch(array, copy=False), whole)
    else:
        with pytest.raises(ValueError, match="sharded over 8 devices"):
            to_torch(array, copy=False)
