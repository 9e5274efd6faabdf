"""The largest sizes build, and larger ones are refused by name."""

import pytest
from support import H100, assert_builds, planned

from tirsched import tir_kernels
from tirsched._workload import parse_workload
from tirsched.schedules.core.expr import i64, simplify, static, substitute
from tirsched.schedules.products.gemv.problem import Lanes

MOST = 2**30


@pytest.mark.parametrize(
    "text",
    [
        f"gemv_q4:n=8,k={MOST}",
        f"gemm:m={MOST},n=1024,k=1024",
        f"gemm_fp8:m=8,n=8,k={MOST}",
        f"attention:batch=1,q_len=64,kv_len={MOST},heads=1,dim=64",
        f"ssd:batch=1,seq={MOST // 2},heads=1,dim=64",
    ],
)
def test_the_largest_sizes_build(text):
    assert_builds(planned(parse_workload(text).func()))


@pytest.mark.parametrize(
    "text, message",
    [
        (f"gemv:n=8,k={MOST + 1}", f"k must be an integer from 1 to {MOST}"),
        (f"gemv:n={MOST},k={MOST}", f"w must have at most {2**40} elements"),
        (f"gemm:m={MOST},n={MOST},k=8", "out must have at most"),
        (f"moe_gemv:experts=2,top_k={MOST},n={MOST},k=8", "out must have at most"),
        (f"attention:batch={MOST},q_len={MOST},kv_len=1,heads={MOST},dim=8", "q_len . heads must"),
        (f"ssd:batch={MOST},seq={MOST},heads=8,dim=8", "x must have at most"),
    ],
)
def test_larger_ones_are_refused(text, message):
    with pytest.raises(ValueError, match=message):
        parse_workload(text)


def test_a_grid_that_would_wrap_around_is_refused_on_the_host():
    func = tir_kernels.gemm(m=1, n=4, k=1, batch=None)
    case = planned(func, H100).choices[0].branch.case
    (check,), batch = case.checks(Lanes(1, 32, 1, 1, 0)), func.params[0].shape[0]
    holds = [
        static(simplify(substitute(check.condition, {batch: i64(b)})))
        for b in (MOST // 4, MOST // 4 + 1)
    ]
    assert holds == [1, 0]
