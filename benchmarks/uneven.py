"""Times paged decoding of one long sequence among short ones."""

import argparse
from typing import Any

import torch
from rows import print_rows
from torch import Tensor

from tirsched._logs.reader import lookup_in
from tirsched._measure.bench import measure_kernel
from tirsched._measure.peers import paged
from tirsched._measure.references.attention import Attention
from tirsched._measure.subjects import subject_for
from tirsched._plan import plan
from tirsched._targets import target_for
from tirsched._workload import parse_workload

LENGTHS, PAGE = [1024] * 31 + [32768], 16
SIZES = f"batch={len(LENGTHS)},q_len=1,kv_len={max(LENGTHS)},heads=32,kv_heads=8,dim=128"
WORKLOAD = parse_workload(f"paged_attention:{SIZES},page={PAGE}")


class Uneven(Attention):
    def __init__(self) -> None:
        super().__init__(WORKLOAD.arguments, "cuda", subject_for(WORKLOAD).workspace)

    def _shapes(self) -> dict[str, list[int]]:
        shapes = super()._shapes()
        return shapes | {"pages": [sum(LENGTHS) // PAGE, *shapes["pages"][1:]]}

    def inputs(self) -> list[Tensor]:
        """The pool holds only the pages that are used, in shuffled order."""
        _, pages, table, lengths, _ = inputs = super().inputs()
        lengths.copy_(torch.tensor(LENGTHS))
        used = torch.arange(table.shape[1], device="cuda") < lengths[:, None] // PAGE
        table.zero_()[used] = torch.randperm(len(pages), device="cuda").int()
        return inputs


def measure() -> dict[str, Any]:
    kernel, subject = plan(WORKLOAD.func(), target_for(None), lookup_in(None)).build(), Uneven()
    peers = {
        "fa3": paged.flash_attention_3(subject),
        "flashinfer": paged.flashinfer_decode(subject),
    }
    return measure_kernel("own:uneven-decode", kernel.mod["main"], subject, peers)


if __name__ == "__main__":
    print_rows(argparse.ArgumentParser(description=__doc__), lambda _: [measure()])
