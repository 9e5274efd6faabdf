import pytest
import torch
from support import both_targets, gpu_kernel, guarded, random_arguments
from user_functions import PRODUCTS, half_accumulator

pytestmark = pytest.mark.gpu


@both_targets
@pytest.mark.parametrize("m, rows", [(1, [1]), (6, [6]), (None, [1, 3, 20])])
@pytest.mark.parametrize("product", PRODUCTS)
def test_users_own_functions(product, m, rows, target):
    func, meaning = product(m, 328, 1056)
    kernel = guarded(gpu_kernel(func, target))
    for count in rows:
        *inputs, out = random_arguments(func, {"m": count})
        kernel(*inputs, out)
        exact = meaning(*(t.double() if t.is_floating_point() else t for t in inputs))
        # One rounding of the output, and float32's error in a sum of 1,056 terms.
        allowed = torch.finfo(out.dtype).eps / 2 * exact.abs() + 1e-5 * exact.abs().max()
        assert ((out - exact).abs() <= allowed).all()


@both_targets
def test_a_half_accumulator_is_summed_in_float32(target):
    func, _ = half_accumulator(1, 8, 4096)
    x, w, out = random_arguments(func)
    x.fill_(200), w.fill_(400)
    w[:, 1::2] = -400  # each product overflows float16
    w[:, 1] = -399
    gpu_kernel(func, target)(x, w, out)
    assert (out == 200).all()
