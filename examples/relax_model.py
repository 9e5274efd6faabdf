"""A Relax model through the pipeline. One build serves decoding (GEMV) and prefill (GEMM)."""

import numpy as np
import tvm
from tvm import relax
from tvm.relax.frontend import nn

import tirsched

HIDDEN, INNER = 512, 1408


class Mlp(nn.Module):
    def __init__(self) -> None:
        self.up = nn.Linear(HIDDEN, INNER, bias=True, dtype="float16", out_dtype="float32")
        self.down = nn.Linear(INNER, HIDDEN, bias=False, dtype="float16", out_dtype="float32")

    def forward(self, x: nn.Tensor) -> nn.Tensor:
        inner = nn.silu(self.up(x)).astype("float16")
        return x + self.down(inner).astype("float16")


mod, parameters = Mlp().export_tvm(
    {"forward": {"x": nn.spec.Tensor([1, "tokens", HIDDEN], "float16")}}
)
device = tvm.cuda() if tvm.cuda().exist else tvm.cpu()
target = tvm.target.Target.from_device(device) if tvm.cuda().exist else tvm.target.Target("llvm")
model = relax.VirtualMachine(
    tvm.compile(mod, target, relax_pipeline=tirsched.pipeline(target)), device
)

random = np.random.default_rng(0)
weights = [random.normal(0, 0.04, [int(e) for e in p.shape]).astype(p.dtype) for _, p in parameters]
up, bias, down = (array.astype("float64") for array in weights)
for tokens in (1, 5, 300):
    x = random.normal(0, 1, (1, tokens, HIDDEN)).astype("float16")
    out = model["forward"](*(tvm.runtime.tensor(array, device) for array in (x, *weights)))
    inner = x @ up.T + bias
    np.testing.assert_allclose(out.numpy(), x + (inner / (1 + np.exp(-inner))) @ down.T, atol=1e-2)
    print(f"{tokens} tokens: right on {target.kind.name}")
