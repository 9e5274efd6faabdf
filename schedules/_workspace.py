"""The size of a kernel's workspace, for users who call the kernel themselves."""

from tvm import tirx

from tirsched.schedules.core.labels import verified_label, with_workspace_of
from tirsched.tir_kernels._options import size
from tirsched.tir_kernels._spec import KERNELS


def workspace_size(func: tirx.PrimFunc, **lengths: int) -> int:
    """The float32 elements of `func`'s `workspace` tensor.

    `lengths` gives the largest value of each argument that was left symbolic.
    """
    label = verified_label(func, *KERNELS.values())
    if label is None or (spec := KERNELS[label.kernel]).workspace is None:
        raise ValueError("func must be a kernel of tir_kernels that has a workspace")
    if unknown := sorted(lengths.keys() - spec.lengths.keys()):
        raise ValueError(f"lengths must be among {', '.join(spec.lengths)}, got {unknown[0]}")
    given = label.arguments | lengths
    known = {name: 0 if given[name] == 0 else size(name, given[name]) for name in spec.lengths}
    return int(spec.workspace(given | known))


def with_fixed_workspace(func: tirx.PrimFunc, **lengths: int) -> tirx.PrimFunc:
    """`func` with a `workspace` of exactly `workspace_size` elements, as MetaSchedule needs."""
    return with_workspace_of(func, workspace_size(func, **lengths))
