"""What connects the kernels to PyTorch, which is optional: this file must not import it."""

from typing import Any

import tvm


def from_torch(program: Any, *, keep_params_as_input: bool = False) -> tvm.IRModule:
    """A `torch.export` program as a Relax module, with its attention and products in one piece.

    With `keep_params_as_input`, `relax.frontend.detach_params` gives the weights to pass last.
    """
    from tirsched._torch.importer import import_program

    return import_program(program, keep_params_as_input)
