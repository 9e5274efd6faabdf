"""fp8 values are exact where TVM has no such type: on the CPU, and in the Ampere form."""

import pytest
import torch
import tvm
from support import A100, cuda_sources, relax_main, relax_module
from tvm import relax

import tirsched
from tirsched._toolchain import compile_source

TYPES = ["float8_e4m3fn", "float8_e5m2"]
TVMS_CONVERSION = "<< (uchar)1) >> (uchar)"


def programs(name):
    """Each in Relax and in PyTorch, with its input's type."""
    fp8 = getattr(torch, name)
    return {
        "widened": (lambda x: x.astype("float16"), torch.Tensor.half, name),
        "rounded": (lambda x: x.astype(name), lambda x: x.to(fp8), "bfloat16"),
        "there and back": (
            lambda x: x.astype(name).astype("float32") + x,
            lambda x: x.to(fp8).float() + x,
            "float32",
        ),
        "transposed": (relax.op.permute_dims, lambda x: x.T, name),
        "joined": (lambda x: relax.op.concat([x, x], 1), lambda x: torch.cat([x, x], 1), name),
        "largest of columns": (
            lambda x: relax.op.max(x.astype("float32"), 0),
            lambda x: x.float().amax(0),
            name,
        ),
    }


def values(name, dtype):
    """Every finite value of fp8, or those and the points between them."""
    every = torch.arange(256).byte().view(getattr(torch, name)).float().nan_to_num(0, 0, 0)
    if dtype != name:
        every = torch.cat([every, every * 0.97, (every + every.roll(1)) / 2])
    return every.view(-1, 64).to(getattr(torch, dtype))


each_program = pytest.mark.parametrize("program", programs(TYPES[0]))


@each_program
@pytest.mark.parametrize("name", TYPES)
def test_on_the_cpu(name, program):
    ours, exact, dtype = programs(name)[program]
    x = values(name, dtype)
    got = relax_main(relax_module(ours, (x.shape, dtype)), "cpu")(x)
    assert torch.equal(got.float(), exact(x).float())


def for_ampere(function, x, dtype):
    mod = relax_module(function, (x.shape, dtype))
    return tvm.compile(mod, A100, relax_pipeline=tirsched.pipeline(A100))


@each_program
@pytest.mark.parametrize("name", TYPES)
def test_the_ampere_form_leaves_no_conversion_to_tvm(name, program):
    ours, _, dtype = programs(name)[program]
    for source in cuda_sources(for_ampere(ours, values(name, dtype), dtype)):
        assert TVMS_CONVERSION not in source and compile_source(source, 80).cubin


def test_tvm_itself_has_that_conversion():
    mod = relax_module(lambda x: x.astype("float32"), ((64,), TYPES[0]))
    (source,) = cuda_sources(tvm.compile(mod, A100))
    assert TVMS_CONVERSION in source


@pytest.mark.gpu
@each_program
@pytest.mark.parametrize("name", TYPES)
def test_the_ampere_form_on_the_gpu(name, program):
    ours, exact, dtype = programs(name)[program]
    x = values(name, dtype).cuda()
    got = relax.VirtualMachine(for_ampere(ours, x, dtype), tvm.cuda())["main"](x)
    assert torch.equal(torch.from_dlpack(got).float(), exact(x).float())
