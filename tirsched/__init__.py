"""Fast TensorIR kernels, schedule rules and tuning logs for Apache TVM on H100 and A100."""

from tirsched._pipeline import apply_rules, pipeline
from tirsched._replay.step import StepGraph
from tirsched._report import report
from tirsched._toolchain import use_pip_cuda
from tirsched._torch import from_torch, swap_scans
from tirsched._tuning.calibrate import calibrate
from tirsched._tuning.session import tune

__all__ = [
    "StepGraph",
    "apply_rules",
    "calibrate",
    "from_torch",
    "pipeline",
    "report",
    "swap_scans",
    "tune",
    "use_pip_cuda",
]
__version__ = "0.1.0"
