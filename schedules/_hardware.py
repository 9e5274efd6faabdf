"""The hardware model: what fits on a GPU, and how many waves a grid takes."""

import dataclasses
from dataclasses import dataclass

import tvm
from tvm.target import Target

WARP = 32
REGISTERS_PER_SM = 65536
MAX_THREAD_REGISTERS = 255
STATIC_SHARED = 48 * 1024
RESERVED_SHARED = 1024  # the driver takes this much for each CTA


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def power_of_two(size: int | None) -> int:
    """`size` rounded up, as logs hold a length; 0 for none."""
    return 1 << (size - 1).bit_length() if size else 0


@dataclass(frozen=True)
class Gpu:
    arch: int  # 90 for sm_90 and sm_90a
    sms: int
    shared_per_sm: int
    threads_per_sm: int
    max_ctas_per_sm: int
    bytes_per_us: float
    flops_per_cycle: int  # of one SM's tensor cores, on dense 16-bit operands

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


@dataclass(frozen=True)
class Occupancy:
    """A grid of `tiles` units of work, each taking one CTA's resources."""

    gpu: Gpu
    tiles: int
    threads: int
    registers: int
    shared: int
    cluster: int = 1

    @property
    def ctas_per_sm(self) -> int:
        return self.gpu.ctas_per_sm(self.threads, self.registers, self.shared)

    @property
    def slots(self) -> int:
        return self.ctas_per_sm * self.gpu.clusters(self.cluster) * self.cluster

    @property
    def waves(self) -> int:
        return ceil_div(self.tiles, self.slots)

    @property
    def last_wave_fill(self) -> float:
        return self.tiles / self.slots - (self.waves - 1)

    def explain(self) -> dict[str, str]:
        return {
            "threads": str(self.threads),
            "shared memory": f"{self.shared} bytes",
            "registers": f"{self.registers} (model)",
            "CTAs per SM": str(self.ctas_per_sm),
            "waves": f"{self.waves}, the last {self.last_wave_fill:.0%} full",
        }


H100 = Gpu(90, 132, 228 * 1024, 2048, 32, 3.35e6, 4096)
A100 = Gpu(80, 108, 164 * 1024, 2048, 32, 2.04e6, 2048)
# The limits of sm_86 and sm_89, which every other GPU since Ampere also meets.
_SMALLEST = Gpu(86, 82, 100 * 1024, 1536, 16, 0.94e6, 512)
_SMS = "tirsched-sms-"  # a CUDA target has no attribute for the count


def arch_number(arch: str) -> int:
    return int(arch.removeprefix("sm_").rstrip("af"))


def with_sms(target: Target, sms: int | None) -> Target:
    """For a GPU in another machine, whose SMs cannot be counted from here."""
    attributes = {name: value for name, value in target.export().items() if name != "model"}
    return Target(attributes | ({"model": f"{_SMS}{sms}"} if sms else {}))


def gpu_for(target: Target) -> Gpu | None:
    """The GPU that `target` names, or `None` if it has no kernels of ours."""
    if target.kind.name != "cuda" or "arch" not in target.attrs:
        return None
    arch = arch_number(str(target.attrs["arch"]))
    if arch < 80:
        return None
    gpu = {90: H100, 80: A100}.get(arch) or dataclasses.replace(_SMALLEST, arch=arch)
    model, device = str(target.attrs.get("model", "")), tvm.cuda()
    if model.startswith(_SMS):
        return dataclasses.replace(gpu, sms=int(model.removeprefix(_SMS)))
    if device.exist and device.compute_version.replace(".", "") == str(arch):
        return dataclasses.replace(gpu, sms=device.multi_processor_count)
    return gpu
