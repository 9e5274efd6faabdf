"""Other libraries' mixture-of-experts layers. Each is made from our tensors, and takes
`(x, logits)`. Only PyTorch's computes our function; the others do as much work on other values."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tirsched._measure.peers.low_precision import UINT4_LESS_8
from tirsched._measure.peers.moe import grouped
from tirsched._measure.references.moe import Moe

Layer = Callable[[Tensor, Tensor], object]
Tensors = dict[str, Tensor]
_PRODUCTS = "up", "down"


def pytorch(subject: Moe, own: Tensors) -> Layer:
    matrices = {name: own[f"w_{name}"].mT for name in _PRODUCTS}

    def layer(x: Tensor, logits: Tensor) -> Tensor:
        best, ids = logits.topk(subject.arguments["top_k"])
        return grouped(subject, matrices, x, ids, best.softmax(-1))

    return layer


def triton(subject: Moe, own: Tensors) -> Layer:
    """`triton_kernels`, whose only fused activation is gpt-oss's."""
    parts = "matmul_ogs swiglu tensor topk tensor_details.layout matmul_ogs_details.opt_flags"
    ogs, swiglu, tensor, topk, layout, flags = (
        importlib.import_module(f"triton_kernels.{part}") for part in parts.split()
    )
    experts, top_k, packed = (subject.arguments[n] for n in ("experts", "top_k", "weights"))
    flags.reset_opt_flags_constraints()
    if packed:
        flags.update_opt_flags_constraints({"split_k": 1})

    def operand(name: str) -> dict[str, Any]:
        w, scales = own[f"w_{name}"].mT, None
        if packed:
            w = tensor.wrap_torch_tensor(w, dtype=tensor.FP4)
            w = tensor.convert_layout(w, layout.HopperMXValueLayout, mx_axis=1)
            scales = tensor.wrap_torch_tensor(own[f"{name}_scales"].mT)
            scales = tensor.convert_layout(
                scales, layout.HopperMXScaleLayout, mx_axis=1, num_warps=8
            )
        return {"w": w, "bias": None, "precision_config": ogs.PrecisionConfig(weight_scale=scales)}

    up, down = map(operand, _PRODUCTS)
    spec = ogs.FnSpecs("swiglu", swiglu.swiglu_fn, ("alpha", "limit"), reduction_n=2)
    up["fused_activation"] = ogs.FusedActivation(spec, (1.702, 7.0))

    def layer(x: Tensor, logits: Tensor) -> object:
        best = topk.topk(logits, top_k)
        by_token, by_expert = best.mask_metadata.row_sorted_indx, best.mask_metadata.col_sorted_indx
        runs = tensor.make_ragged_tensor_metadata(best.mask_metadata.col_sum, len(by_token))
        gates = best.vals.flatten()[by_expert]
        routed = {"routing_data": ogs.RoutingData(gates, runs.slice_sizes, experts, top_k, runs)}
        inner = ogs.matmul_ogs(x, **up, **routed, gather_indx=ogs.GatherIndx(by_expert, by_token))
        back = ogs.ScatterIndx(by_token, by_expert)
        return ogs.matmul_ogs(inner, **down, **routed, scatter_indx=back, gammas=gates)

    return layer


def marlin(subject: Moe, own: Tensors) -> Layer:
    """The launches of vLLM's `fused_marlin_moe`."""
    for name in ("vllm._C", "vllm._moe_C"):
        importlib.import_module(name)
    tokens, experts, top_k = (subject.arguments[n] for n in ("tokens", "experts", "top_k"))
    pairs, ops = tokens * top_k, torch.ops._moe_C
    tile = min(rows for rows in (8, 16, 32, 48, 64) if pairs < 0.9 * rows * experts or rows == 64)
    room = min(pairs * tile, pairs + experts * (tile - 1))
    ids, unused, gates = own["ids"], own["ids"].clone(), own["gates"]
    order = [ids.new_empty(count) for count in (room, -(-room // tile), 1)]
    locks = ids.new_zeros(1024)
    scales = {name: own[f"{name}_scales"].mT.contiguous() for name in _PRODUCTS}

    def product(name: str, rows: Tensor) -> Any:
        (m, k), n, last = rows.shape, scales[name].shape[-1], name == "down"
        words = own[f"w_{name}"].view(torch.int32).view(experts, k // 16, 2 * n)
        tensors = rows, rows.new_empty(pairs, n), words, None, scales[name], *[None] * 5, locks
        routed = *order, gates, tile, 1 if last else top_k, last
        options = True, False, True, False, -1, -1, -1  # as the dense peer's, and its own tiles
        return ops.moe_wna16_marlin_gemm(*tensors, *routed, UINT4_LESS_8, m, n, k, *options)

    def layer(x: Tensor, logits: Tensor) -> object:
        ops.topk_softmax(gates, ids, unused, logits, True, None)
        ops.moe_align_block_size(ids, experts, tile, *order, None)
        inner = x.new_empty(pairs, subject.arguments["inner"])
        torch.ops._C.silu_and_mul(inner, product("up", x))
        return product("down", inner).view(tokens, top_k, -1).sum(1)

    return layer


def deepgemm(subject: Moe, own: Tensors) -> Layer:
    """Only its two products, on rows that are already sorted, and quantised to fp8."""
    multiply = importlib.import_module("deep_gemm").m_grouped_fp8_gemm_nt_masked
    ids = own["logits"][0].topk(subject.arguments["top_k"]).indices.flatten()
    counts = ids.bincount(minlength=subject.arguments["experts"]).int()
    room, products = -(-int(counts.max()) // 256) * 256, []
    for name in _PRODUCTS:
        w, scales = own[f"w_{name}"], own[f"{name}_scales"]
        experts, n, k = w.shape
        rows = subject.normal(experts, room, k).to(w.dtype)
        row_scales = scales.new_ones(experts, k // 128, room).mT
        products.append(((rows, row_scales), (w, scales), subject.normal(experts, room, n)))
    expected = max(len(ids) // len(counts), 1)
    return lambda *_: [multiply(*tensors, counts, expected) for tensors in products]


LAYERS = {"torch-grouped": pytorch, "triton-moe": triton, "marlin": marlin, "deepgemm": deepgemm}
