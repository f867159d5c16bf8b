import pytest
import torch
import torch.nn.functional as F

from sparsefn.models.layer_call import decode_call
from tests.support import assert_near

X, WEIGHT, BIAS = torch.ones(3, 4), torch.ones(4, 4), torch.ones(4)


@pytest.mark.parametrize(
    ("func", "args", "kwargs", "bias"),
    [
        (F.linear, (X, WEIGHT, BIAS), {}, BIAS),
        (F.linear, (X,), {"weight": WEIGHT, "bias": BIAS}, BIAS),
        (torch.addmm, (BIAS, X, WEIGHT), {}, BIAS),
        (torch.matmul, (), {"input": X, "other": WEIGHT}, None),
        (torch.einsum, ("ab,bc->ac", X, WEIGHT), {}, None),
    ],
)
def test_the_arguments_are_found_however_they_are_passed(func, args, kwargs, bias):
    call = decode_call(func, args, kwargs)
    assert call.input is X
    assert call.weight is WEIGHT
    assert call.bias is bias
    assert call.run().equal(func(*args, **kwargs))


def test_other_operations_are_no_layer_calls():
    assert decode_call(torch.add, (X, X), {}) is None
    assert decode_call(torch.einsum, ("ab->a", X), {}) is None


def test_a_large_layer_gives_the_same_result_by_the_fast_path():
    x, weight, bias = torch.randn(2, 256, 256) / 16, torch.randn(512, 256), torch.randn(512)
    call = decode_call(F.linear, (x, weight, bias), {})
    assert_near(call.run_fast(), F.linear(x, weight, bias))


def test_a_large_half_precision_product_runs_in_float32_on_a_cpu():
    def linear(x, weight, bias):
        dtypes.append(weight.dtype)
        return F.linear(x, weight, bias)

    dtypes, args = [], [torch.randn(shape).half() for shape in ((4, 512), (256, 512), (256,))]
    found = decode_call(linear, args, {}).run_fast()
    torch.testing.assert_close(found, F.linear(*args), atol=0.05, rtol=0.01)
    assert dtypes == [torch.float32]
