import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.ad_checkpoint import checkpoint_name
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from interop import torch_function
from interop.bridge import exchange, programs, residuals


def jax_layer(x, weight):
    return jnp.tanh(x @ weight)


def torch_layer(x, weight):
    return torch.tanh(x @ weight)


layer = torch_function(jax_layer)


def gradients(output, *inputs):
    cotangent = torch.randn(output.shape, dtype=output.dtype, generator=torch.Generator().manual_seed(1))
    return torch.autograd.grad(output, inputs, cotangent.to(output.device))


def saved_by(call):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        return call(), saved


@pytest.mark.quick
def test_values_and_gradients_match(randn):
    x, weight = randn(5, 7), randn(7, 3)
    assert_close(layer(x, weight), torch_layer(x, weight))
    assert_close(gradients(layer(x, weight), x, weight), gradients(torch_layer(x, weight), x, weight))


def test_pytrees_integers_keywords_and_unused_outputs(randn, device):
    def fn(params, ids, *, scale, name):
        rows = params["table"][ids] * scale
        return {name: rows, "best": rows.argmax(-1), "unused": params["other"] * 2, "nothing": None}

    table, other, ids = randn(6, 4), randn(2), torch.tensor([5, 0, 5], device=device)
    out = torch_function(fn)({"table": table, "other": other}, ids, scale=3, name="rows")
    assert out["best"].tolist() == table[ids].argmax(-1).tolist()
    assert out["nothing"] is None
    assert not out["best"].requires_grad
    expected = (*gradients(table[ids] * 3, table), torch.zeros_like(other))
    assert_close(gradients(out["rows"], table, other), expected)


@pytest.mark.quick
def test_an_unused_output_with_an_infinite_derivative_spoils_no_gradient(device):
    x = torch.zeros(3, device=device, requires_grad=True)
    torch_function(lambda x: (2 * x, jnp.linalg.norm(x)))(x)[0].sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


@pytest.mark.quick
def test_cotangents_that_are_sparse_or_not_stored(randn, device):
    double, table, ids = torch_function(lambda x: 2 * x), randn(3, 2), torch.tensor([1], device=device)
    assert not gradients(torch.sgn(double(table)), table)[0].any()
    torch.nn.functional.embedding(ids, double(table), sparse=True).sum().backward()
    assert table.grad.tolist() == [[0, 0], [2, 2], [0, 0]]


@pytest.mark.cpu
def test_under_a_mesh_of_several_devices(randn):
    x, weight = randn(5, 7), randn(7, 3)
    with jax.set_mesh(jax.make_mesh((2,), ("data",))):
        assert_close(gradients(layer(x, weight), x, weight), gradients(torch_layer(x, weight), x, weight))
        assert jax.sharding.get_abstract_mesh().size == 2


def test_each_direction_is_traced_once_for_a_shape(randn):
    traces = []

    @jax.custom_vjp
    def double(x):
        return 2 * x

    double.defvjp(lambda x: (traces.append("forward") or 2 * x, None), lambda _, g: (traces.append("back") or 2 * g,))
    bridged = torch_function(double)
    for rows in (2, 2, 3, 2, 3):
        bridged(randn(rows, 4)).sum().backward()
    assert traces == ["forward", "back"] * 2


def test_constants_that_compare_equal_are_told_apart(device):
    scale = torch_function(lambda x, factor: x * factor)
    ids = torch.ones(2, dtype=torch.int32, device=device)
    assert (scale(ids, 1).dtype, scale(ids, 1.0).dtype) == (torch.int32, torch.float32)


def test_inputs_that_need_no_gradient_cost_none(randn):
    seen = []

    @jax.custom_vjp
    def product(a, b):
        return a * b

    def forward(a, b):
        seen.append((a.perturbed, b.perturbed))
        return a.value * b.value, b.value

    product.defvjp(forward, lambda b, g: (g * b, None), symbolic_zeros=True)
    bridged, a, b = torch_function(product), randn(3), randn(3).detach()
    with torch.no_grad():
        out, saved = saved_by(lambda: bridged(a, b))
    assert (seen, saved, out.requires_grad) == ([], [], False)
    bridged(a, b).sum().backward()
    assert seen == [(True, False)]
    assert b.grad is None
    assert_close(a.grad, b)


def test_inference_mode(randn):
    with torch.inference_mode():
        x, weight = randn(5, 7), randn(7, 3)
        assert_close(layer(x, weight), torch_layer(x, weight))


def test_views_of_inputs_and_outputs_are_saved_without_a_copy(randn):
    @jax.custom_vjp
    def exp_of_product(rows, kernel):
        return jnp.exp(rows @ kernel)

    def forward(rows, kernel):
        out = jnp.exp(rows @ kernel)
        return out, (rows, kernel, out)

    exp_of_product.defvjp(forward, lambda kept, g: ((g * kept[2]) @ kept[1].T, kept[0].T @ (g * kept[2])))
    bridged = torch_function(jax.jit(lambda x, w: exp_of_product(x.reshape(6, 4), w.T).reshape(2, 3, 5)))
    x, weight = randn(2, 3, 4), randn(5, 4, scale=0.3)
    out, saved = saved_by(lambda: bridged(x, weight))
    assert [t.data_ptr() for t in saved] == [x.data_ptr(), weight.data_ptr(), out.data_ptr()]
    assert_close(gradients(out, x, weight), gradients(torch.exp(x @ weight.T), x, weight))


def test_gradients_reach_dot_grad_without_a_copy(randn, monkeypatch):
    addresses, export = [], exchange.export_array
    monkeypatch.setattr(
        exchange, "export_array", lambda a, *r: addresses.append(a.unsafe_buffer_pointer()) or export(a, *r)
    )
    x, weight = randn(5, 7), randn(7, 3)
    layer(x, weight).sum().backward()
    assert addresses[-2:] == [x.grad.data_ptr(), weight.grad.data_ptr()]


def test_a_retained_graph_gives_the_gradient_again(randn):
    x, weight = randn(5, 7), randn(7, 3)
    loss = layer(x, weight).sum()
    loss.backward(retain_graph=True)
    first = weight.grad.clone()
    loss.backward()
    assert_close(first, torch.autograd.grad(torch_layer(x, weight).sum(), weight)[0])
    assert torch.equal(weight.grad, 2 * first)


def test_changing_an_input_after_the_call_leaves_the_result_alone(device):
    slow = torch_function(lambda x: jax.lax.fori_loop(0, 50, lambda _, total: jnp.sin(total) * 0 + x, x))
    for value in range(1, 6):
        x = torch.full((256, 256), float(value), device=device)
        out = slow(x)
        x.zero_()
        assert (out == value).all()


def test_changing_a_saved_input_before_the_backward_pass_raises(randn):
    x, weight = randn(5, 7) * 1, randn(7, 3)
    out = layer(x, weight)
    x.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("recording", [False, True])
def test_outputs_share_no_memory_with_inputs_or_each_other(recording, randn):
    x = randn(4)
    before = x.detach().clone()
    with torch.set_grad_enabled(recording):
        outputs = torch_function(lambda x: (x, x, *[x + 1] * 2))(x)
    assert len({x.data_ptr(), *(out.data_ptr() for out in outputs)}) == 5
    outputs[0].zero_()
    assert torch.equal(x, before)


def test_a_constant_output_survives_being_overwritten(device):
    table = jnp.arange(4.0)
    bridged, x = torch_function(lambda x: table), torch.ones(1, device=device)
    bridged(x).zero_()
    assert bridged(x).tolist() == table.tolist() == [0, 1, 2, 3]


def test_strided_inputs_and_cotangents(randn):
    packed, weight = randn(5, 14), randn(3, 7)
    for x, kernel in [(packed[:, ::2], weight.T), (packed[:, 7:], weight.T.contiguous()), (packed[:, :7], weight.T)]:
        ours, theirs = layer(x, kernel).T, torch_layer(x, kernel).T
        assert_close(ours, theirs)
        assert_close(gradients(ours, packed, weight), gradients(theirs, packed, weight))


def test_empty_inputs(randn):
    x, weight = randn(0, 7), randn(7, 3)
    assert_close(gradients(layer(x, weight), x, weight), (torch.zeros_like(x), torch.zeros_like(weight)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant, randn):
    x, weight = randn(5, 7), randn(7, 7)
    checkpoint(lambda x: layer(layer(x, weight), weight), x, use_reentrant=reentrant).sum().backward()
    expected = torch.autograd.grad(torch_layer(torch_layer(x, weight), weight).sum(), (x, weight))
    assert_close((x.grad, weight.grad), expected, atol=1e-4, rtol=1e-4)


def test_residuals_are_freed_with_the_graph(randn):
    out, saved = saved_by(lambda: torch_function(jnp.sin)(randn(64)))
    (storage,) = [weakref.ref(tensor.untyped_storage()) for tensor in saved]
    saved.clear()
    gc.collect(0)
    assert storage() is not None
    out.sum().backward()
    assert storage() is None


def test_residuals_do_not_cross_back_to_jax(randn, monkeypatch):
    out = torch_function(jnp.sin)(randn(64))
    counts, import_tensors = [], exchange.import_tensors
    monkeypatch.setattr(exchange, "import_tensors", lambda ts, s: counts.append(len(ts)) or import_tensors(ts, s))
    out.sum().backward()
    assert counts == [1]


def test_residuals_can_be_offloaded(randn):
    x, weight = randn(5, 7), randn(7, 3)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: (t.cpu().clone(), t.device), lambda p: p[0].to(p[1])):
        out = layer(x, weight)
    assert_close(gradients(out, x, weight), gradients(torch_layer(x, weight), x, weight))


def test_autocast(randn, device):
    x, weight = randn(5, 7), randn(7, 3, scale=0.3)
    with torch.autocast(device, dtype=torch.bfloat16):
        kept, cast = layer(x, weight), torch_function(jax_layer, follow_autocast=True)(x, weight)
        expected = torch_layer(x, weight)
    assert_close(kept, torch_layer(x, weight))
    assert_close(cast, expected)
    assert_close(gradients(cast, x, weight), gradients(expected, x, weight), atol=3e-2, rtol=3e-2)


@pytest.mark.cpu
def test_under_torch_compile(randn):
    x, weight = randn(5, 7), randn(7, 3)
    compiled = torch.compile(lambda x, weight: layer(x * 2, weight).sin(), backend="aot_eager")
    ours, theirs = compiled(x, weight), torch_layer(x * 2, weight).sin()
    assert_close((ours, gradients(ours, x, weight)), (theirs, gradients(theirs, x, weight)))


def test_complex_gradients_follow_pytorch(device):
    z = torch.randn(4, dtype=torch.complex64, device=device, requires_grad=True)
    assert_close(gradients(torch_function(lambda z: z * z * 1j)(z), z), gradients(z * z * 1j, z))


def test_settings_of_the_forward_pass_hold_in_the_backward_pass(randn):
    x = randn(4, dtype=torch.float64)
    with jax.enable_x64():
        out = torch_function(jnp.sin)(x)
    assert_close(gradients(out, x), gradients(x.sin(), x), atol=1e-14, rtol=1e-14)


@pytest.mark.cpu
def test_a_random_key_can_be_saved_for_the_backward_pass(randn):
    def dropout(x, seed):
        return jax.checkpoint(lambda x, key: x * jax.random.bernoulli(key, 0.5, x.shape))(x, jax.random.key(seed))

    x = randn(32)
    out = torch_function(dropout)(x, torch.tensor(3))
    out.sum().backward()
    assert 0 < x.grad.sum() < 32
    assert torch.equal(x.grad, (out != 0).float())


def test_misuse_names_the_remedy(randn):
    x, weight = randn(5, 7), randn(7, 3)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(layer(x, weight).sum(), x, create_graph=True)
    with pytest.raises(TypeError, match="argument weight has type ndarray"):
        layer(x, weight=np.ones((7, 3)))
    with pytest.raises(TypeError, match=r"argument 1 has dtype torch\.float64"):
        layer(x, weight.double())
    with pytest.raises(ValueError, match="move them to one device"):
        layer(x, weight.to("meta"))
    with pytest.raises(TypeError, match="at least one tensor"):
        layer(1.0, 2.0)


@pytest.mark.quick
@pytest.mark.parametrize(("fn", "kept"), [(lambda x, y: 2 * x, 1), (lambda x, y: jnp.ones(2), 2)])
def test_a_program_keeps_an_argument_through_which_to_wait_for_pytorch(fn, kept):
    lowered = programs._jit(lambda arrays: fn(*arrays), "program").lower([jnp.ones(2)] * 2)
    assert len(jax.tree.leaves(lowered.compile().input_shardings)) == kept


VIEWS = {
    "reshape": lambda x: x.reshape(6),
    "squeeze": lambda x: x.squeeze(0),
    "broadcast_in_dim": lambda x: x[None],
    "copy": jnp.copy,
    "stop_gradient": jax.lax.stop_gradient,
    "name": lambda x: checkpoint_name(x, "kept"),
    "transpose": lambda x: x.T,
    "jit": jax.jit(lambda x: x.mT),
}


@pytest.mark.quick
@pytest.mark.parametrize("primitive", VIEWS)
def test_jax_still_names_its_views_as_the_bridge_expects(primitive):
    """Were one renamed, every weight that passes through it would be saved as a copy, with no other sign."""
    jaxpr = jax.make_jaxpr(VIEWS[primitive])(x := jnp.arange(6.0).reshape(1, 2, 3)).jaxpr
    (view,), own = residuals.find_views(jaxpr, 0)
    assert ([equation.primitive.name for equation in jaxpr.eqns], own) == ([primitive], [])
    assert np.array_equal(view.of(x), VIEWS[primitive](x))
