"""The named targets, and the GPU that is present."""

import tvm
from tvm.target import Target

NAMED = {"h100": "nvidia/nvidia-h100", "a100": "nvidia/nvidia-a100"}


def present_gpu() -> str | None:
    device = tvm.cuda()
    return device.device_name if device.exist else None


def present_arch() -> int:
    return int(tvm.cuda().compute_version.replace(".", ""))


def require_gpu(purpose: str) -> None:
    if present_gpu() is None:
        raise RuntimeError(f"{purpose} needs a CUDA GPU, and none was found")
    if present_arch() < 80:
        raise RuntimeError(f"{purpose} needs sm_80 or newer, and this GPU is sm_{present_arch()}")


def detected(index: int = 0) -> Target:
    """Inside `with target`, TVM compiles for exactly its name, and only sm_90a has wgmma."""
    target = Target.from_device(tvm.cuda(index))
    return (
        Target({**target.export(), "arch": "sm_90a"}) if target.attrs["arch"] == "sm_90" else target
    )


def target_for(name: str | None) -> Target:
    """A named target, or the present GPU for `None`."""
    return Target(NAMED[name]) if name else detected()
