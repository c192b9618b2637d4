"""The recipe on a real checkpoint, whose first token and a few features are far louder than the rest."""

import functools
from pydoc_data.topics import topics

import jax
import numpy as np
import pytest
import torch
import transformers

import pallas_kernels as pk
from pallas_kernels.internal import Weight, linear, linears_in_fp8
from tests.decoder.test_smollm2 import NAME
from tests.fp8.support import MATRICES, errors, rowwise_product, step

pytestmark = [pytest.mark.cpu, pytest.mark.exhaustive]


def model_and_ids():
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(NAME).encode(topics["class"])[:512]).view(2, -1)
    return model, ids


def operands_of_every_projection():
    model, ids = model_and_ids()
    seen = []
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(lambda layer, inputs, y: seen.append((inputs[0], layer.weight.T, y)))
    cotangents = torch.autograd.grad(model(input_ids=ids, labels=ids).loss, [y for *_, y in seen])
    for (x, kernel, _), dy in zip(seen, cotangents, strict=True):
        yield [tensor.detach().flatten(0, -2).numpy() for tensor in (x, kernel, dy)]


def test_every_product_is_within_a_quarter_of_the_row_wise_recipe():
    ours, theirs = (
        jax.jit(step(fn)) for fn in (functools.partial(pk.fp8_dot_general, dimension_numbers=MATRICES), rowwise_product)
    )
    found = []
    for arrays in operands_of_every_projection():
        x, kernel, dy = (array.astype(np.float64) for array in arrays)
        exact = x @ kernel, (dy @ kernel.T, x.T @ dy)
        found.append([errors(fn(*arrays), exact) for fn in (ours, theirs)])
    ours, theirs = np.moveaxis(found, 1, 0)
    assert len(found) == 30 * 7
    assert (ours <= 1.25 * theirs).all()


def test_the_head_keeps_the_loss_within_half_a_percent():
    """Without a second term for the loud features, the loss is 2% higher, and the table's gradient a third off."""
    model, ids = model_and_ids()
    x, table = (tensor.detach().numpy() for tensor in (model.model(ids).last_hidden_state, model.lm_head.weight))
    ours, exact = (
        jax.jit(jax.value_and_grad(functools.partial(pk.causal_lm_loss, fp8=fp8), (0, 1)))(x, table, ids.numpy())
        for fp8 in (True, False)
    )
    assert (errors(ours, exact) < [0.005, 0.08, 0.08]).all()


def test_query_key_and_value_lose_nothing_by_sharing_their_scales():
    def run(joined, x, kernels, dys):
        weights = [Weight(kernel) for kernel in kernels]
        ys = linears_in_fp8(x, weights, None) if joined else [linear(x, weight, fp8=True) for weight in weights]
        return sum((y * dy).sum() for y, dy in zip(ys, dys, strict=True))

    gradients, operands = jax.jit(jax.grad(run, (1, 2)), static_argnums=0), list(operands_of_every_projection())
    for first in range(0, len(operands), 7):
        (x, *_), kernels, dys = zip(*operands[first : first + 3], strict=True)
        exact = sum(dy @ kernel.T for dy, kernel in zip(dys, kernels, strict=True)), [x.T @ dy for dy in dys]
        together, apart = (errors(gradients(joined, x, kernels, dys), exact) for joined in (True, False))
        assert (together <= 1.05 * apart).all()
