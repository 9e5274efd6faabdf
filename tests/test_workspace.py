"""Kernels whose workspace has been given a fixed size."""

import pytest
from support import H100, Trial, both_devices, kernel_on

from tirsched import schedules
from tirsched.schedules.core.labels import with_workspace_of

kernels = pytest.mark.parametrize(
    "text",
    [
        "attention:batch=1,q_len=1,kv_len=600,heads=2,kv_heads=1,dim=64,split=128",
        "paged_attention:batch=2,q_len=1,kv_len=600,heads=2,kv_heads=1,dim=64,page=16,split=128",
        "moe:tokens=2,experts=2,top_k=1,hidden=64,inner=64",
    ],
    ids=lambda text: text.partition(":")[0],
)


@both_devices
@kernels
def test_a_fixed_workspace_gives_the_right_result(text, device):
    trial = Trial(text, device)
    fixed = schedules.with_fixed_workspace(trial.workload.func())
    trial.kernel = lambda symbolic: kernel_on(device, fixed, H100, None)
    assert trial.run()


@kernels
def test_one_that_is_too_small_is_refused(text):
    trial = Trial(text, "cpu")
    trial.tensors["workspace"] = trial["workspace"][:4]
    fixed = with_workspace_of(trial.workload.func(), 4)
    trial.kernel = lambda symbolic: kernel_on("cpu", fixed, H100, None)
    with pytest.raises((ValueError, AssertionError), match="workspace must have"):
        trial.run()
