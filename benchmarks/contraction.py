"""Times schedules that are made of primitives alone, beside cuBLAS and cuDNN."""

import argparse
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import tvm
from rows import print_rows
from torch import Tensor
from torch.nn import functional as F
from tvm import te, tirx, topi

import tirsched
from tirsched._measure.bench import measure_kernel
from tirsched._measure.peers.peer import Peer, prepared
from tirsched._measure.references.subject import Subject
from tirsched._targets import target_for
from tirsched.schedules.contraction.rule import Contraction, Tf32Contraction


class Row(NamedTuple):
    define: Callable[..., te.Tensor]
    plain: Callable[..., Tensor]
    shapes: Sequence[Sequence[int]]
    peers: dict[str, Peer]
    dtype: str = "float16"
    out: str = "float16"


def matmul(x: te.Tensor, w: te.Tensor) -> te.Tensor:
    wide = "int32" if x.dtype == "int8" else "float32"
    return topi.nn.matmul(x, w, out_dtype=wide, transpose_b=True)


def conv1d(x: Tensor, w: Tensor) -> Tensor:
    return F.conv1d(x, w, stride=2, padding=1)


def channels_last(x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    return x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1).contiguous(
        memory_format=torch.channels_last
    )


def conv2d(x: Tensor, w: Tensor) -> Tensor:
    return F.conv2d(x, w, padding=1).permute(0, 2, 3, 1)


SQUARE = [(4096, 4096)] * 2
CUBLAS = {"cublas": Peer(lambda x, w, out: torch.mm(x, w.T, out=out))}
ROWS = {
    "matmul": Row(matmul, F.linear, SQUARE, CUBLAS),
    "matmul-tf32": Row(matmul, F.linear, SQUARE, CUBLAS, "float32", "float32"),
    "matmul-int8": Row(
        matmul,
        lambda x, w: F.linear(x.double(), w.double()).to(x.dtype),
        SQUARE,
        {"cublas": Peer(lambda x, w, out: torch._int_mm(x, w.T))},
        "int8",
        "float32",
    ),
    "conv1d": Row(
        lambda x, w: topi.nn.conv1d_ncw(x, w, 2, 1, 1, "float32"),
        conv1d,
        [(4, 1280, 3000), (1280, 1280, 3)],
        {"cudnn": Peer(lambda x, w, out: conv1d(x, w))},
    ),
    "conv2d": Row(
        lambda x, w: topi.nn.conv2d_nhwc(x, w, 1, 1, 1, "float32"),
        lambda x, w: conv2d(*channels_last(x, w)),
        [(64, 14, 14, 256), (3, 3, 256, 256)],
        {"cudnn": Peer(prepared(lambda x, w, out: channels_last(x, w), conv2d))},
    ),
}


def function(row: Row) -> tirx.PrimFunc:
    inputs = [te.placeholder(shape, row.dtype) for shape in row.shapes]
    return te.create_prim_func([*inputs, topi.cast(row.define(*inputs), row.out)])


class Operands(Subject):
    def __init__(self, row: Row) -> None:
        super().__init__({"dtype": "float16"}, "cuda")
        self.row, self.dtype = row, getattr(torch, row.out)

    def inputs(self) -> list[Tensor]:
        """With the ten bits that tf32 keeps."""
        scale, dtype = 20 if self.row.dtype == "int8" else 1, getattr(torch, self.row.dtype)
        return [self.normal(*shape, scale=scale).half().to(dtype) for shape in self.row.shapes]

    def compute(self, inputs: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        return [self.row.plain(*(tensor.to(dtype) for tensor in inputs))]


def measure(name: str, row: Row, mod: tvm.IRModule) -> dict[str, Any]:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True
    kernel = tvm.compile(mod, target_for(None)).mod["main"]
    return measure_kernel(name, kernel, Operands(row), row.peers)


def by_the_rule(only: str | None) -> Iterator[dict[str, Any]]:
    for name in [only] if only else ROWS:
        rule = Tf32Contraction() if ROWS[name].dtype == "float32" else Contraction()
        sch: Any = rule.apply(function(ROWS[name]), target_for(None), False)
        yield measure(f"own:{name}", ROWS[name], sch.mod)


def tutorial() -> Iterator[dict[str, Any]]:
    page = (Path(__file__).parents[1] / "docs" / "tutorial.md").read_text()
    names: dict[str, Any] = {"tirsched": tirsched, "tvm": tvm, "target": target_for(None)}
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)), names)
    cublas = Peer(lambda x, w, out: torch.mm(x, w.T, out_dtype=torch.float32))
    row = ROWS["matmul"]._replace(out="float32", peers={"cublas": cublas})
    for step, mod in names["steps"].items():
        yield measure(f"tutorial:{step}", row, mod)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=ROWS)
    parser.add_argument("--tutorial", action="store_true", help="time the tutorial's steps")
    print_rows(parser, lambda given: tutorial() if given.tutorial else by_the_rule(given.only))
