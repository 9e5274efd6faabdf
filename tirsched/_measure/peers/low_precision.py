"""Peers of the fp8 and int4 products."""

import importlib
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm

from tirsched._measure.peers.peer import Peer, prepared
from tirsched._measure.references.low_precision import GemmFp8, GemmInt4
from tirsched._measure.references.subject import Subject

_FEW_ROWS = 64  # Marlin and tinygemm are made for decoding
_MARLIN_GROUP = 128
UINT4_LESS_8 = 1125899907892224  # the id of vLLM's `scalar_types.uint4b8`


def of_fp8(subject: GemmFp8, ampere_form: bool) -> dict[str, Peer]:
    if "groups" in subject.arguments:
        return _in_bfloat16(subject, subject.arguments["groups"])
    by_block = subject.arguments["scales"] == "block"

    def for_cublas(
        x: Tensor, x_scales: Tensor, w: Tensor, w_scales: Tensor, *_: Tensor
    ) -> Sequence[Tensor]:
        if by_block:
            return x, w.T, _by_columns(x_scales), w_scales.T
        return x, w.T, x_scales[:, None], w_scales[None]

    def cublas(x: Tensor, w: Tensor, x_scales: Tensor, w_scales: Tensor) -> Tensor:
        return torch._scaled_mm(x, w, x_scales, w_scales, out_dtype=torch.bfloat16)

    def deepgemm(x: Tensor, x_scales: Tensor, w: Tensor, w_scales: Tensor, out: Tensor) -> None:
        importlib.import_module("deep_gemm").fp8_gemm_nt((x, x_scales), (w, w_scales), out)

    name = "cublas-blockwise" if by_block else "cublas-rowwise"
    peers = {name: Peer(prepared(for_cublas, cublas))}
    try:
        cublas(*for_cublas(*subject.inputs()))
    except (RuntimeError, ValueError):  # cuBLAS has no fp8 kernel for many odd shapes
        peers = _in_bfloat16(subject, 1)
    if by_block:
        peers["deepgemm"] = Peer(prepared(lambda x, s, *rest: (x, _by_columns(s), *rest), deepgemm))
    return peers


def of_int4(subject: GemmInt4, ampere_form: bool) -> dict[str, Peer]:
    arguments = subject.arguments
    few = arguments["m"] <= _FEW_ROWS and arguments["batch"] == 1
    if not few or arguments["dtype"] != "bfloat16":
        return _in_bfloat16(subject, arguments["batch"]) | marlin(subject)

    def repacked(
        x: Tensor, w: Tensor, scale: Tensor, zero: Tensor, out: Tensor
    ) -> Sequence[object]:
        unsigned = w.view(torch.uint8) ^ 0x88
        tiles = torch._convert_weight_to_int4pack(unsigned << 4 | unsigned >> 4, 8)
        return x, tiles, arguments["group"], torch.stack([scale, zero], -1).bfloat16()

    return {"tinygemm": Peer(prepared(repacked, torch._weight_int4pack_mm))} | marlin(subject)


def marlin(subject: Subject) -> dict[str, Peer]:
    """vLLM's. Its weights have another order and no zeros, so random ones stand in."""
    m, n, k, group = (subject.arguments[name] for name in ("m", "n", "k", "group"))
    plain = subject.arguments.get("batch", 1) == 1 and "float8" not in subject.arguments["dtype"]
    if m > _FEW_ROWS or group != _MARLIN_GROUP or not plain:
        return {}
    locks = torch.zeros(1024, dtype=torch.int32, device=subject.device)

    def own(x: Tensor, *_: Tensor) -> Sequence[Tensor]:
        importlib.import_module("vllm._C")
        words = torch.randint(
            -(2**31), 2**31 - 1, (k // 16, 2 * n), dtype=torch.int32, device=x.device
        )
        return x, words, subject.normal(k // group, n, scale=k**-0.5)

    def call(x: Tensor, words: Tensor, scales: Tensor) -> Tensor:
        tensors = x, None, words, None, scales, None, None, None, None, None, locks
        # The whole sum is there; no atomic additions; a float32 reduction; no float zeros.
        return torch.ops._C.marlin_gemm(*tensors, UINT4_LESS_8, m, n, k, True, False, True, False)

    return {"marlin": Peer(prepared(own, call), same_result=False)}


def _by_columns(scales: Tensor) -> Tensor:
    return scales.T.contiguous().T


def _in_bfloat16(subject: Subject, batch: int) -> dict[str, Peer]:
    """The same shape, on operands of its own."""
    m, n, k = (subject.arguments[name] for name in "mnk")
    x, w = subject.normal(batch * m, k).bfloat16(), subject.normal(batch, n, k).bfloat16()
    ends = torch.arange(1, batch + 1, dtype=torch.int32, device=subject.device) * m

    def call(left: Tensor, right: Tensor) -> Tensor:
        return left @ right[0].T if batch == 1 else grouped_mm(left, right.mT, offs=ends)

    peer = Peer(prepared(lambda *_: (x.clone(), w.clone()), call), same_result=False)
    return {"cublas-bf16" if batch == 1 else "torch-grouped": peer}
