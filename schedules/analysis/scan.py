"""Reads a function of `tir_kernels` as a scan."""

from tvm import tirx

from tirsched.schedules.core.labels import Label, verified_label
from tirsched.tir_kernels._scan.delta import GATED_DELTA, GATED_DELTA_STEP, delta_scan
from tirsched.tir_kernels._scan.meaning import Scan
from tirsched.tir_kernels._scan.spec import CHUNK_SCAN, SSD, SSD_STEP
from tirsched.tir_kernels._spec import KERNELS

_DELTAS = GATED_DELTA, GATED_DELTA_STEP
SCANS = (SSD, CHUNK_SCAN, SSD_STEP, *_DELTAS)


def match_scan(func: tirx.PrimFunc) -> tuple[Label, Scan] | None:
    """The kernel that `func` is, and its meaning over its own tensors and symbolic sizes."""
    label = verified_label(func, *SCANS)
    if label is None:
        return None
    declared = KERNELS[label.kernel].declared(label.arguments, func.params)
    delta = KERNELS[label.kernel] in _DELTAS
    return label, delta_scan(declared) if delta else Scan.of(label.kernel, declared)
