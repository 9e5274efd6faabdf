"""Times two findings of the GEMM model on and off: the tile's shape, and the tail rule."""

import dataclasses

import torch

from tirsched._measure.checker import Checker
from tirsched._measure.subjects import subject_for
from tirsched._measure.timing import Rotation, compare
from tirsched._plan import Plan, cuda_source, plan
from tirsched._targets import target_for
from tirsched._toolchain import compile_source, use_pip_cuda
from tirsched._workload import parse_workload
from tirsched.schedules.core.choice import no_logs
from tirsched.schedules.products.gemm.problem import Wgmma

WIDE = Wgmma(128, 256, warpgroups=2, stages=4, cluster_rows=2, band=16)
COMPARISONS = {
    "grouped_gemm:groups=4,m=2048,n=8192,k=8192,dtype=bfloat16": {
        "128x256x64, two warpgroups": WIDE,
        "128x128x128, one warpgroup": Wgmma(
            128, 128, 1, stages=3, depth=128, cluster_rows=2, band=16
        ),
    },
    "gemm:m=4096,n=2112,k=7168,dtype=bfloat16": {
        "128x176, last wave 91% full": Wgmma(128, 176, 2, stages=5, cluster_rows=2),
        "128x256, last wave 18% full": WIDE,
    },
    "gemm:m=4096,n=7168,k=16384,dtype=bfloat16": {
        "128 CTAs": WIDE,
        "132 CTAs": dataclasses.replace(WIDE, trim=0),
    },
}


def report(text: str, configs: dict[str, Wgmma]) -> None:
    workload, target = parse_workload(text), target_for("h100")
    func, subject = workload.func(), subject_for(workload)
    (choice,), checker = plan(func, target, no_logs).choices, Checker(subject)
    rotation, replays, faults = Rotation(subject, checker.inputs, checker.outputs()), [], []
    for config in configs.values():
        library = Plan(func, target, [dataclasses.replace(choice, config=config)]).build()
        checker.check(library.mod["main"])
        replays.append(rotation.capture(library.mod["main"]))
        faults.append(compile_source(cuda_source(library), 90).fault or "")
    flops = 2 * checker.exact[0].numel() * workload.arguments["k"]
    print(text)
    for name, seconds, fault in zip(configs, compare(replays), faults, strict=True):
        print(f"  {name:<30}{seconds * 1e6:8.1f} us {flops / seconds / 1e12:5.0f} TFLOPS  {fault}")


if __name__ == "__main__":
    use_pip_cuda()
    print(torch.cuda.get_device_name())
    for text, configs in COMPARISONS.items():
        report(text, configs)
