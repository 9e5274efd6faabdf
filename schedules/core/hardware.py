"""The GPUs' limits."""

from dataclasses import dataclass

from tirsched.schedules.core.calibration import Fit, fit_of
from tirsched.tir_kernels._integers import ceil_div, round_up

WARP = 32
REGISTERS_PER_SM = 65536
MAX_THREAD_REGISTERS = 255
STATIC_SHARED = 48 * 1024
RESERVED_SHARED = 1024  # the driver takes this much for each CTA


def registers_at_launch(threads: int) -> int:
    """Of each thread, when one CTA takes all of an SM's. Its warp roles may then trade them."""
    return min(REGISTERS_PER_SM // threads // 8 * 8, MAX_THREAD_REGISTERS)


@dataclass(frozen=True)
class Gpu:
    arch: int  # 90 for sm_90 and sm_90a
    sms: int
    shared_per_sm: int
    threads_per_sm: int
    max_ctas_per_sm: int
    bytes_per_us: float
    flops_per_cycle: int  # of one SM's tensor cores, on dense 16-bit operands
    calibration: str = ""  # it ranks kernels, and changes none

    @property
    def fit(self) -> Fit:
        return fit_of(self.calibration)

    def memory_us(self, count: float) -> float:
        """The least time to move so many bytes."""
        return count / (self.bytes_per_us * self.fit.chip.memory_share)

    def tensor_cycles(self, flops: float) -> float:
        return flops / (self.flops_per_cycle * self.fit.chip.tensor_share)

    @property
    def hopper(self) -> bool:
        """Whether TMA, wgmma and dependent launch are used. wgmma exists on sm_90 alone."""
        return self.arch == 90

    @property
    def shared_per_cta(self) -> int:
        return self.shared_per_sm - RESERVED_SHARED

    def clusters(self, size: int) -> int:
        """How many run at once with one CTA to an SM.

        A cluster lies within one GPC. SMs come in pairs, but an H100's GPCs differ in size, and
        larger clusters strand about one SM in eleven.
        """
        return (self.sms if size <= 2 else self.sms * 10 // 11) // size

    def ctas_per_sm(self, threads: int, registers: int, shared: int) -> int:
        """How many CTAs are resident together; 0 if one does not fit."""
        if registers > MAX_THREAD_REGISTERS:
            return 0
        # Each of an SM's four schedulers has its own quarter of the registers.
        warps = REGISTERS_PER_SM // 4 // (round_up(registers, 8) * WARP) * 4
        return min(
            warps // ceil_div(threads, WARP),
            self.shared_per_sm // (round_up(shared, 128) + RESERVED_SHARED),
            self.threads_per_sm // threads,
            self.max_ctas_per_sm,
        )


H100 = Gpu(90, 132, 228 * 1024, 2048, 32, 3.35e6, 4096)
A100 = Gpu(80, 108, 164 * 1024, 2048, 32, 2.04e6, 2048)
# The limits of sm_86 and sm_89, which every other GPU since Ampere also meets.
SMALLEST = Gpu(86, 82, 100 * 1024, 1536, 16, 0.94e6, 512)
