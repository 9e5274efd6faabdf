"""Reads a function of `tir_kernels` as Mamba-2's scan."""

from tvm import tirx

from tirsched.schedules.core.labels import Label, verified_label
from tirsched.tir_kernels._scan.meaning import Scan
from tirsched.tir_kernels._scan.spec import CHUNK_SCAN, SSD, SSD_STEP
from tirsched.tir_kernels._spec import KERNELS

SCANS = (SSD, CHUNK_SCAN, SSD_STEP)


def match_scan(func: tirx.PrimFunc) -> tuple[Label, Scan] | None:
    """The kernel that `func` is, and its meaning over its own tensors and symbolic sizes."""
    label = verified_label(func, *SCANS)
    if label is None:
        return None
    declared = KERNELS[label.kernel].declared(label.arguments, func.params)
    return label, Scan.of(label.kernel, declared)
