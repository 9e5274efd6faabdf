"""Times builds beside stock TVM's, each in a new process. `taskset -c 0` gives one core's times."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import tvm
from tvm import relax

import tirsched
from tirsched._targets import present_gpu, target_for

WIDTHS = range(1024, 2305, 128)


def layers() -> tvm.IRModule:
    """Ten linear layers of distinct sizes, each with a bias and SiLU, over a symbolic length."""

    def tensor(*shape: object) -> relax.Var:
        inputs.append(relax.Var(f"in{len(inputs)}", relax.TensorType(shape, "float16")))
        return inputs[-1]

    builder, inputs = relax.BlockBuilder(), list[relax.Var]()
    x = tensor(tvm.tirx.Var("tokens", "int64"), WIDTHS[0])
    weights = [(tensor(n, n - WIDTHS.step), tensor(n)) for n in WIDTHS[1:]]
    with builder.function("main", inputs):
        with builder.dataflow():
            for w, bias in weights:
                x = relax.op.nn.silu(relax.op.linear(x, w, bias))
            x = builder.emit_output(x)
        builder.emit_func_output(x)
    return builder.get()


def work_of(name: str) -> Callable[[], object]:
    if name in ("stock", "pipeline"):
        mod, target = layers(), target_for("h100")
        make = tirsched.pipeline if name == "pipeline" else relax.get_default_pipeline
        return lambda: tvm.compile(mod, target, relax_pipeline=make(target))
    import torch

    from tirsched import torch_ops

    x = torch.ones(1024, 1024, dtype=torch.float16, device="cuda")
    tensors = [x, x] if name == "gemm" else [x.view(1, -1, 8, 128)] * 3
    return lambda: getattr(torch_ops, name)(*tensors)


if sys.argv[1:]:
    work, start = work_of(sys.argv[1]), time.perf_counter()
    work()
    print(time.perf_counter() - start)
else:
    print(f"{len(os.sched_getaffinity(0))} cores, GPU: {present_gpu()}")
    for name in ["stock", "pipeline", *(["gemm", "attention"] if present_gpu() else [])]:
        with tempfile.TemporaryDirectory() as os.environ["TIRSCHED_CACHE"]:
            command = [sys.executable, __file__, name]
            cold, warm = (float(subprocess.check_output(command)) for _ in range(2))
        print(f"{name}: {cold:.1f} s with an empty cache, and then {warm:.1f} s", flush=True)
