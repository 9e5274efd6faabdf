"""Every number of the time models that was fitted to measurements, on an H100 SXM.

Those of `Attention`, `PlainGemm` and `Stationary`, of norms and single waves in a GEMV, of a GEMM's
clusters, parts, strips and start, and of a mixture's pieces are from an H200, which has the same
SMs.

The models rank candidates; their estimates are no predictions of absolute time. A rate "per cycle"
is that of one SM. The models of GEMV, GEMM and attention read theirs through `Gpu.fit`, so that a
log folder's calibration can replace them.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple


def overlapped(*limits: float, power: int) -> float:
    """The time of work with several bottlenecks. The higher `power`, the nearer the largest."""
    return float(sum(limit**power for limit in limits) ** (1 / power))


@dataclass(frozen=True)
class Chip:
    cycles_per_us: float = 1700  # the clock under load
    memory_share: float = 1  # of the bandwidth that `hardware` gives the architecture
    tensor_share: float = 1  # of the tensor cores' rate, likewise
    shared_bytes_per_cycle: int = 128
    l2_bytes_per_cycle: int = 48  # while all SMs are reading
    exps_per_cycle: int = 16
    # What memory delivers between one kernel's last load and the next one's first. A longer
    # prefetch only competes with the real loads.
    pause_bytes: int = 4_400_000
    long_pause_bytes: int = 26_000_000  # the same, while a few queries attend


@dataclass(frozen=True)
class Gemv:
    overlap: int = 6  # the power of `overlapped`
    traffic: float = 1.1  # memory's time over that at its nominal bandwidth
    load_us: float = 0.39  # a step's wait for its weights
    finish_us: float = 1.0  # a CTA's start, and the sum across its threads
    issues_per_us: int = 5500  # warp instructions in one SM
    wave_us: float = 0.67  # idle between two waves, unless other resident CTAs hide it

    # Memory idles while the last CTAs end. That tail grows with:
    tail_step_us: float = 0.14  # each step of a CTA
    tail_instructions_per_us: int = 940  # a thread's instructions
    one_wave_tail_steps: int = 2  # only these count, where unpacking CTAs all start together
    one_wave_fill: float = 0.85  # with fewer, some SMs take their fill and others stay empty
    tail_in_flight: float = 0.38  # the time of the loads in flight, of which this part shows
    tail_cta_bytes: float = 0.02  # the time of one CTA's weights in every SM, likewise

    # A prefetch saves this part of the time of the loads in flight, counted up to a limit.
    prefetch_gain: float = 0.1
    prefetch_limit_us: float = 1.5
    # A small CTA whose only step covers most of the sum has all of its weights prefetched. The
    # first wave then reads from L2 alone, and the kernel in effect starts this much sooner.
    whole_prefetch_us: float = 2.4
    whole_prefetch_fill: float = 0.75  # the part of that step's loads that must be of use
    whole_prefetch_threads: range = range(128, 257)

    # A thread's instructions in the `Diagonal` layout:
    diagonal_pair: tuple[int, int] = 16, 130  # for a pair of pieces, of 16-bit and packed weights
    diagonal_finish: int = 100
    # in the `Mma` layout, for 16-bit and for packed weights:
    mma_load: tuple[int, int] = 3, 60  # for each 16 bytes of weights
    mma_piece: tuple[int, int] = 2, 20  # for their activations
    mma_piece_row: tuple[int, int] = 0, 24  # and more, for each row of those
    mma_finish: int = 60
    mma_finish_tile: int = 10
    fold_element: int = 10  # for each activation, in each pass of a norm
    fold_finish: int = 50
    # and in the `Lanes` layout:
    lanes_load: int = 2
    lanes_weight: tuple[int, int] = 1, 8  # to widen a 16-bit weight, and to unpack a smaller one
    lanes_step: int = 6
    lanes_finish: int = 40
    lanes_finish_turn: int = 25  # for each turn over the lanes' partial sums
    lanes_spare_registers: int = 20  # for addresses and counters

    # The `Stationary` layout:
    stationary_start_us: float = 2.2  # a CTA's first loads, and the sum across its warps
    stationary_prefetch_us: float = 0.5
    stationary_load_us: float = 1.0  # a tile's wait for its weights
    stationary_piece_row: int = 8  # instructions for a piece, for each eight rows
    stationary_spare_registers: int = 36


@dataclass(frozen=True)
class Gemm:
    overlap: int = 6
    start_us: float = 2
    exposed_start_us: float = 0.95  # more for the Hopper form, behind a kernel that hides none
    partial_sums_us: float = 2  # the second kernel of a sum in parts
    partial_bytes_per_us: float = 2.4e6  # and its sums, out and back in
    cluster_us: float = 0.5  # more, for the launch of a cluster and its first barrier
    load_cycles: int = 1100  # the latency of a load that misses L2
    unpacked_per_cycle: int = 40  # nibbles to 16 bits, at four instructions for each pair
    streaming_rows: int = 256  # up to here, the weights' bytes set the time
    few_rows: int = 512  # up to here, CTAs that multicast activations only wait for each other

    # With fp8 or packed weights, the Hopper form's cycles in each step:
    third_warpgroup_cycles: int = 90  # three warpgroups wait longer for one another than two
    idle_multicast_cycles: int = 20  # that waiting, with few rows
    exposed_unpacking: float = 0.25  # the part of the unpacking that no product hides
    register_product_cycles: int = 40  # to start a wgmma whose left operand is in registers
    narrow_product_cycles: int = 64  # a band of fp8 rows takes this long to read, however narrow
    promotion_cycles: int = 150  # waiting for an fp8 product, before its sums can be added
    second_partial_cycles: int = 40  # a second set of fp8 sums adds a wait
    scale_select_columns: int = 32  # choosing between two blocks' scales costs as many columns do
    # and for each tile:
    wgmma_finish_cycles: int = 300
    stored_per_cycle: int = 48  # outputs
    strip_cycles: int = 40  # for each store of a band's strip
    odd_store_cycles: float = 0.03  # more for each output, if tiles end inside a sector
    split_cycles: int = 900  # for each CTA that shares the sum
    reduced_per_cycle: int = 2  # outputs, across a cluster
    instructions_per_cycle: int = 100  # of the epilogue, over all lanes of an SM
    hidden_epilogue: float = 0.7  # the part of a deferred epilogue that the next products hide
    last_stores: float = 1.5  # the last wave's stores take this many times their nominal time

    # The Ampere form:
    barrier_cycles: int = 150  # of each step, unless other resident CTAs hide it
    issue_gap_warps: int = 2  # with this many warps in an SM, the tensor cores idle half the time
    mma_finish_cycles: int = 700
    mma_stored_per_cycle: int = 16

    # Registers for addresses, counters and the epilogue's temporaries:
    spare_registers: int = 56
    deferred_spare_registers: int = 40  # a deferred epilogue works on one strip at a time
    fp8_spare_registers: int = 24
    fp8_band_registers: tuple[int, int] = 8, 12  # more for each band, with fp8 and int4 weights

    # Defaults that follow from a tile:
    most_stages: int = 12
    enough_stages: int = 6
    deep_stages: int = 4  # unpacking sets the pace, and more requests at once delay the first
    prefetched_steps: int = 5
    least_prefetched_bytes: int = 7 * 1024  # smaller boxes only delay the real loads
    short_sum: int = 2048
    short_prefetched_steps: int = 2  # more of a short sum costs more than it saves


@dataclass(frozen=True)
class PlainGemm:
    """The Hopper form on 16-bit weights. Names that `Gemm` also has mean the same."""

    overlap: int = 10
    start_us: float = 2
    cluster_us: float = 0.62
    multicast_gain: float = 0.013  # over several waves, it saves this part of the time
    moving_power: float = 0.12  # and what narrower tiles add to it
    traffic: float = 0.78  # what memory's nominal time counts beside the tensor cores'
    repeated_weights: float = 0.19  # more of that, if a few CTAs each fetch the same cold weights
    cached_bytes: float = 50e6  # of activations, which L2 holds
    last_stores: float = 0.6

    # Each step:
    load_cycles: int = 2000
    l2_bytes_per_cycle: int = 54  # while all SMs are reading
    packed_clusters: float = 1.5  # they fill some GPCs first, as if so many more SMs read
    # Outside a cluster, neighbours ask for the same activations at once, and only this part counts.
    coalesced_activations: float = 0.75
    shared_reads: float = 0.78  # the parts of shared memory's nominal time that show
    shared_writes: float = 0.66
    third_warpgroup_cycles: int = 38
    idle_multicast_cycles: int = 36  # where a single wave multicasts only its activations

    # Each tile:
    finish_cycles: int = 420
    stored_per_cycle: int = 14
    undeferred_sum: int = 256  # terms; up to here, deferring a tile's stores gains nothing
    strip_cycles: int = 154
    odd_store_cycles: float = 0.09
    split_cycles: int = 400
    reduced_per_cycle: float = 6.5


@dataclass(frozen=True)
class Attention:
    overlap: int = 3
    clock_share: float = 33 / 34  # these cycles were fitted at a clock 3% below `Chip`'s
    traffic: float = 1  # memory's time over that at its nominal bandwidth

    # The Hopper form. A warpgroup's own step is its scores' product and then its softmax.
    softmax_per_exp: float = 1.73  # the softmax's time over that of its exponentials alone
    own_step_cycles: int = 804  # the waits and barriers within that
    step_scale: float = 0.94  # measured steps over the overlapped limits
    tile_cycles: int = 697  # between two tiles
    one_store_slot_cycles: int = 330  # more, if each strip waits for the store before it
    one_q_stage_cycles: int = 1940  # more, if the next queries cannot load meanwhile
    stored_per_cycle: float = 44.7  # outputs
    uneven_tiles: float = 0.42  # what the busiest SM has beyond the mean
    launch_us: float = 3.97

    # The Ampere form:
    mma_overlap: int = 6
    mma_launch_us: float = 1.23
    mma_slowdown: float = 1.24  # on Hopper, mma.sync's time over wgmma's
    exposed_exps: float = 1.12  # the softmax's over its exponentials'; other CTAs hide it
    widened_per_cycle: float = 34.2  # keys' and values' items, from fp8
    fetched_per_cycle: float = 110  # bytes, from L2
    mma_stored_per_cycle: float = 8.76  # outputs, for each warp that has a part of their sum
    lone_warp_slowdown: float = 3.59  # one warp's time for a step, over a full SM's
    barrier_cycles: int = 255  # of each step
    cta_cycles: int = 2040  # a CTA's start and end
    load_us: float = 0.54  # the latency of memory, while all SMs are reading
    crowding: float = 0.471  # more of memory's time, with room for just under two grids
    busy_slots: float = 1.0  # slots that are being read on average, and so have no load in flight
    wave_us: float = 1.72  # idle between two waves
    drain: float = 0.631  # the part of the time of the loads in flight that shows at the end
    merge_us: float = 2.28  # the second kernel of split-KV
    merge_part_us: float = 0.101  # and more, for each split
    partial_bytes_per_us: float = 2.22e6  # and for several queries' records, out and back in
    cluster_merge_us: float = 0.437  # the same within a cluster
    cluster_cta_us: float = 0.476  # and more, for each CTA of an SM
    cluster_merged_per_us: float = 8.43  # outputs, by one thread
    eight_warps_us: float = 1.0  # more there, if so many warps must first add their sums up
    # Over a paged cache:
    paged_start_us: float = 1.5  # to read the lengths and the table
    shares_us: float = 0.913  # and to divide the keys by those lengths
    lookup_us: float = 0.273  # more for each load, as a page's number comes first
    paged_step_cycles: int = 272  # and for each step, to work the addresses out
    paged_keys_per_cycle: float = 0.357  # the same, for all CTAs of an SM
    paged_drain: float = 0.25  # less than `drain`, as the next kernel prefetches meanwhile
    prefetched_keys: int = 128  # of one SM; more would keep the previous kernel from ending
    prefetch_us: float = 0.639  # what that many save

    # Registers for addresses and counters, without and with masks, biases or lookups:
    wgmma_spare_registers: tuple[int, int] = 26, 32
    mma_spare_registers: tuple[int, int] = 56, 80
    fp8_registers: int = 16  # more, for keys and values on their way to 16 bits
    # More, for the temporaries of a score's, a mask's or an epilogue's expression:
    free_nodes: int = 24  # one of this size needs none
    nodes_per_register: int = 4
    most_temporaries: int = 32
    bias_margin_registers: int = 8  # left free by a candidate with a bias
    tight_margin_registers: int = 16  # and by one that splits the keys, or has wider values
    interval_registers: int = 8  # to judge blocks by a mask's condition


@dataclass(frozen=True)
class Latent:
    overlap: int = 6
    load_cycles: int = 1300  # the latency of memory, while all SMs are reading
    wgmma_step_cycles: int = 800  # the softmax, and handing the weights over
    mma_slowdown: float = 2.5  # its operands pass through registers, and few warps hide little
    mma_step_cycles: int = 700  # two barriers and the softmax, unless other CTAs hide them
    row_us: float = 0.06  # a tile's start and end, for each of its rows
    prefetch_us: float = 0.3
    spare_registers: int = 72


@dataclass(frozen=True)
class Scan:
    load_cycles: int = 1500  # the latency of memory, while all SMs are reading
    mixed_bandwidth: float = 0.8  # the part of memory's that is left when reads and writes mix

    # The fused scan over TMA is bound by latencies, whatever a chunk's size.
    tma_start_cycles: int = 4500
    tma_chunk_cycles: int = 1450
    tma_stall_cycles: int = 800  # with two stages
    tma_stall_power: int = 3  # how quickly more stages remove that
    # Over cp.async:
    round_cycles: int = 600
    round_elements_per_cycle: int = 10  # of B and x
    round_stall_power: int = 6
    round_scale: float = 1.2  # measured rounds over the sum of those parts
    fused_spare_registers: int = 40
    delta_round_cycles: int = 1500  # its chain of dependent products
    least_segment: int = 512  # tokens; a shorter one saves less than two more launches cost
    fewest_segments: int = 4  # each is run twice, so fewer gain nothing

    # `chunk_scan` in the `Rows` form:
    item_cycles: int = 500
    item_bytes_per_cycle: int = 24
    item_stall: float = 0.25  # the part of a load's latency that shows with two stages
    rows_start_cycles: int = 4000  # loading CB and C
    uneven_waves: float = 0.5  # what the busiest SM has beyond the mean
    rows_scale: float = 1.1  # measured times over the model's
    rows_spare_registers: int = 80
    # and in the `Chunks` form:
    chunk_start_us: float = 2.5
    chunk_tokens_per_us: int = 78  # of one head, when the products set the pace
    scattered_heads: int = 1500  # with this many in a CTA, x's short pieces would halve bandwidth

    step_rows_per_latency: int = 8  # `ssd_step`: this many rows take as long as one load's wait
    step_spare_registers: int = 40
    step_row_registers: int = 10


@dataclass(frozen=True)
class Contraction:
    """Estimates from counts of instructions. Only the gather's cost is from a time, an H200's."""

    # To bring 128 bytes of an operand into shared memory, by how it is read:
    row_cycles: ClassVar[dict[str, float]] = {"copy": 0.6, "vector": 1.5, "gather": 25}
    step_cycles: int = 250  # a step's two barriers, and the draining of its products
    two_stage_cycles: int = 100  # more, as a load has only one step to arrive
    packing_us: float = 5  # for a first kernel's launch and memory
    packed_per_us: float = 7e5  # elements
    cta_cycles: int = 2500
    stored_per_cycle: int = 16
    gather_words: int = 3  # registers for each word that is gathered, with its addresses
    spare_registers: tuple[int, int] = 36, 80  # with wgmma, and with mma.sync's operands
    stock_flops_per_us: float = 5e6  # what stock Dlight reaches without tensor cores
    least_us: float = 20  # below this, stock's long sums in single threads are no quicker
    least_reuse: int = 8  # rows, columns and depth, below which most of a tile is padding


CONTRACTION, LATENT = Contraction(), Latent()
CHIP, GEMV, GEMM, ATTENTION, SCAN = Chip(), Gemv(), Gemm(), Attention(), Scan()


@dataclass(frozen=True)
class Mixture:
    traffic: float = 1.1  # memory's time over that at its nominal bandwidth
    launch_us: float = 2.5  # idle between two kernels
    latency_bytes: int = 8000  # memory's time doubles if an SM has only these in flight
    mma_sync: tuple[float, float] = 1.25, 1.9  # its time over the tensor cores' least, on each GPU
    unpacking_cycles: tuple[float, float] = 0.02, 0.017  # for one weight, in order and by pieces
    idle_warps: float = 1.5  # an SM with only this many warps takes twice as long
    least_wgmma_tokens: int = 40  # with weights from registers, a narrower one is no quicker


MIXTURE = Mixture()

CALIBRATION = "calibration"  # a lookup has it under this name, as if it were a problem


class Fit(NamedTuple):
    """The constants that can be calibrated. Each is named as in `gemm.load_cycles`."""

    chip: Chip = CHIP
    gemv: Gemv = GEMV
    gemm: Gemm = GEMM
    plain_gemm: PlainGemm = PlainGemm()
    attention: Attention = ATTENTION

    def numbers(self) -> dict[str, float]:
        return {
            f"{group}.{name}": value
            for group, constants in self._asdict().items()
            for name, value in vars(constants).items()
            if isinstance(value, int | float)
        }


def calibration_text(numbers: Mapping[str, float]) -> str:
    """A text hashes quickly, and each cached estimate has it in its key."""
    return ",".join(f"{name}={value:.4g}" for name, value in sorted(numbers.items()))


def numbers_of(calibration: str) -> dict[str, float]:
    pairs = (pair.partition("=") for pair in calibration.split(",") if pair)
    return {name: float(value) for name, _, value in pairs}


@functools.lru_cache(64)
def fit_of(calibration: str) -> Fit:
    """Names that this release lacks are passed over."""
    fit = Fit()
    known = fit.numbers()
    for name, value in numbers_of(calibration).items():
        if name in known:
            group, field = name.split(".")
            fit = fit._replace(**{group: replace(getattr(fit, group), **{field: value})})
    return fit
