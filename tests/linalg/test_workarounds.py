"""Each test fails with the plain expression in its workaround's place, in JAX 0.10.

Others are tested through whole optimizers: `zeros_if` and the order of groups in
`tests/engine/test_programs.py`, and `sharded_like` in `tests/rules/test_stacking.py`.
"""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_mup as mup
from optax_mup._linalg import workarounds
from tests.helpers import stateless

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads a CPU's programs")


def compiled(function, *args):
    return jax.jit(function).lower(*args).compile()


def test_false_after_keeps_its_dependency():
    def program(x, y):
        return jnp.where(workarounds.false_after(jnp.sin(x)), 0, y)

    assert " sine(" in compiled(program, 1.0, 2.0).as_text()
    assert not workarounds.false_after(jnp.array([-jnp.inf, 0.5, jnp.inf, jnp.nan])).any()


def test_sum_fused_writes_no_copy_of_its_input():
    bits = np.random.default_rng(0).integers(0, 2**32, (256, 256), np.uint32)
    program = compiled(lambda x: workarounds.sum_fused(x ^ (x >> 13), (0, 1)), bits)
    assert program(bits) == np.sum(bits ^ (bits >> 13), dtype=np.uint32)
    assert program.memory_analysis().temp_size_in_bytes < bits.nbytes / 4


def test_unstack_with_one_kernel_leaves_no_constant_slices():
    x = np.arange(60.0).reshape(20, 3)
    program = compiled(workarounds.unstack_with_one_kernel, x)
    np.testing.assert_array_equal(program(x), x)
    assert program.as_text().count(" slice(") < 10


def clip_by_svd(w):
    return mup.mclip(w, 1.0, method="svd")


def users_qr(w):
    rule = stateless(lambda step, _, **unused: jnp.linalg.qr(step)[0])
    tx = mup.per_matrix(rule, layout={"*": mup.Rule(in_axes=1, out_axes=2)})
    return tx.update(w, tx.init(w))


@pytest.mark.parametrize("function", [clip_by_svd, users_qr])
def test_lapack_gets_one_matrix_at_a_time(function):
    text = jax.jit(function).lower(np.ones((3, 8, 6), np.float32)).as_text()
    operands = re.findall(r"@lapack_\w+.* : \(tensor<(\w+)>", text)
    assert set(operands) == {"8x6xf32"}
