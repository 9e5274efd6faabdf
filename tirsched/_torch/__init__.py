"""What connects the kernels to PyTorch, which is optional: this file must not import it."""

from contextlib import ExitStack
from typing import Any

import tvm


def from_torch(program: Any, *, keep_params_as_input: bool = False) -> tvm.IRModule:
    """A `torch.export` program as a Relax module, with its attention and products in one piece.

    With `keep_params_as_input`, `relax.frontend.detach_params` gives the weights to pass last.
    """
    from tirsched._torch.importer import import_program

    return import_program(program, keep_params_as_input)


def swap_scans(model: Any) -> ExitStack:
    """Makes transformers' Mamba-2 and gated delta layers call our operators, where those apply.

    That holds for every model of the same classes, until the result is closed or its `with` ends.
    """
    from tirsched._torch.scans import swap

    return swap(model)
