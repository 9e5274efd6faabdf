"""Runs a scheduled function's lowered TensorIR on the CPU, warp by warp.

It is strict where a GPU is forgiving: an access out of bounds or a deadlock raises, fresh memory
holds NaN, and asynchronous work lands as late as it may, so a missing wait gives a wrong result.
"""

import ml_dtypes
import numpy as np
import torch
import tvm
from tvm import tirx

from emulator.interpreter import Compiler
from emulator.machine import Memory, Warp
from tirsched.schedules.core.targets import gpu_for


def emulated(func, target):
    """A callable like the one that `tvm.compile` makes, on CPU tensors."""
    lowered = []

    @tvm.instrument.pass_instrument
    class Capture:
        def run_before_pass(self, mod, info):
            if info.name.endswith("SplitHostDevice"):
                lowered.extend(mod.functions.values())

    # Vectors become loops, which load and store the same elements.
    config = {"tirx.disable_vectorize": True}
    with target, tvm.transform.PassContext(config=config, instruments=[Capture()]):
        host_code = tvm.compile(func, target).mod.inspect_source("ll")
    # That memory is the GPU's: the host cannot read it, and a CUDA graph may outlive it.
    assert "TVMBackendAllocWorkspace" not in host_code
    (main,) = lowered
    body = Compiler(gpu_for(target).shared_per_cta).statement(main.body)

    def call(*tensors):
        host = Warp(None, 0, {})
        for buffer, tensor in zip(main.params, tensors, strict=True):
            if isinstance(tensor, int | float):
                host.values[hash(buffer)] = np.dtype(str(buffer.ty.dtype)).type(tensor)
                continue
            assert tensor.is_contiguous() and tensor.dtype == getattr(torch, str(buffer.dtype))
            flat = tensor.reshape(-1)
            if isinstance(buffer.elem_offset, tirx.Var):  # only inputs are views
                skipped = 8 if flat.is_floating_point() else 3
                host.values[hash(buffer.elem_offset)] = np.int64(skipped)
                flat = torch.cat([flat.new_full((skipped,), -1), flat])
            host.values[hash(buffer)] = Memory(flat.view(torch.uint8).numpy())
            for extent, size in zip(buffer.shape, tensor.shape, strict=True):
                if isinstance(extent, tirx.Var):
                    assert host.values.setdefault(hash(extent), np.int64(size)) == size
                elif isinstance(extent, tirx.IntImm):
                    assert extent.value == size
        with np.errstate(all="ignore"):
            assert not list(body(host) or ()), "the host waited"

    return call


assert np.dtype("bfloat16") == ml_dtypes.bfloat16  # importing it teaches NumPy the name
