"""Which GPU a TVM target names."""

import dataclasses

import tvm
from tvm.target import Target

from tirsched.schedules.core.hardware import A100, H100, SMALLEST, Gpu

_SMS = "tirsched-sms-"  # a CUDA target has no attribute for the count


def arch_number(arch: str) -> int:
    return int(arch.removeprefix("sm_").rstrip("af"))


def with_sms(target: Target, sms: int | None) -> Target:
    """For a GPU in another machine, whose SMs cannot be counted from here."""
    attributes = {name: value for name, value in target.export().items() if name != "model"}
    return Target(attributes | ({"model": f"{_SMS}{sms}"} if sms else {}))


def gpu_for(target: Target) -> Gpu | None:
    """The GPU that `target` names, or `None` if it has no kernels of ours."""
    if target.kind.name != "cuda" or "arch" not in target.attrs:
        return None
    arch = arch_number(str(target.attrs["arch"]))
    if arch < 80:
        return None
    gpu = {90: H100, 80: A100}.get(arch) or dataclasses.replace(SMALLEST, arch=arch)
    model, device = str(target.attrs.get("model", "")), tvm.cuda()
    if model.startswith(_SMS):
        return dataclasses.replace(gpu, sms=int(model.removeprefix(_SMS)))
    if device.exist and device.compute_version.replace(".", "") == str(arch):
        return dataclasses.replace(gpu, sms=device.multi_processor_count)
    return gpu
