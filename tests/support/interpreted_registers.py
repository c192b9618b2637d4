"""Teaches the Mosaic interpreter two things that attention does with registers, through private JAX API."""

import jax
import numpy as np
from jax._src import callback
from jax._src.pallas.mosaic_gpu import primitives
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, jaxpr_interpret


def prepare_interpreter():
    """Lets it store into an accumulator, and before jax 0.12, multiply with the left operand in registers."""
    interpreter = jaxpr_interpret.JaxprInterpreter
    interpret, interpret_product = interpreter.interpret, interpreter._interpret_wgmma_ref_p

    def with_stores_as_products(self, jaxpr, *args):
        store, product = primitives.wgmma_accumulator_store_p, primitives.wgmma_ref_p
        eqns = [eqn.replace(primitive=product, outvars=[]) if eqn.primitive is store else eqn for eqn in jaxpr.eqns]
        return interpret(self, jaxpr.replace(eqns=eqns), *args)

    def product_or_store(self, eqn, token, get_invals):
        if isinstance(eqn.invars[1].aval, jax.ref.AbstractRef) or (eqn.params and jax.__version_info__ >= (0, 12)):
            return interpret_product(self, eqn, token, get_invals)
        accumulator, values, *right = get_invals()
        right = right and [right[0], eqn.params["b_transforms_tree"].unflatten(right[1:])]
        arguments = token, self.thread, accumulator, values, *right
        return callback.io_callback(_update, gpu_callbacks.TOKEN_SHAPE_DTYPE, *arguments), []

    interpreter.interpret, interpreter._interpret_wgmma_ref_p = with_stores_as_products, product_or_store


@gpu_callbacks.fail_on_exception
def _update(token, thread, accumulator, values, right=None, transforms=()):
    memory = gpu_callbacks._get_shared_memory()

    def locate(array, transforms=()):
        key = gpu_callbacks.HostAllocationKey.from_array(array)
        return key, memory.access(key, jax.tree.map(int, transforms))

    if right is not None:
        matrix = memory.get_buffer_content(*locate(right, gpu_callbacks._remove_noop_transforms(transforms)), thread)[0]
        values = memory.get_buffer_content(*locate(accumulator), thread)[0] + np.matmul(
            values, matrix, dtype=np.float32
        )
    memory.store_buffer_content(*locate(accumulator), np.asarray(values), thread)
    return token
