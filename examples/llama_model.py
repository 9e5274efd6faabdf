"""A Llama-family model on TVM's paged KV cache, in float16 or with int4 weights."""

from collections.abc import Iterator
from typing import Any

import torch
import tvm
import tvm_ffi
from language_model import DTYPE, PACKED, LanguageModel, Weights, last_row, product
from tvm import relax
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn.llm.kv_cache import PagedKVCache, RopeMode, TIRPagedKVCache

from tirsched import relax_ops, tir_kernels

GROUP = 32
PROJECTIONS = ("qkv", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down")


class Linear(nn.Module):
    def __init__(self, k: int, n: int, int4: bool) -> None:
        self.weight = nn.Parameter((n, k // 8), "uint32") if int4 else nn.Parameter((n, k), DTYPE)
        self.scales = nn.Parameter((n, k // GROUP), DTYPE) if int4 else None

    def forward(self, x: nn.Tensor) -> nn.Tensor:
        if self.scales is None:
            return product(x, self.weight).astype(DTYPE)
        return relax_ops.gemv_q4(x, self.weight, self.scales)


class Layer(nn.Module):
    def __init__(self, config: Any, int4: bool) -> None:
        self.heads, self.dim = config.num_attention_heads, config.head_dim
        hidden, inner = config.hidden_size, config.intermediate_size
        self.norms = nn.ModuleList([norm(config), norm(config)])
        self.qkv = Linear(hidden, (self.heads + 2 * config.num_key_value_heads) * self.dim, int4)
        self.out = Linear(self.heads * self.dim, hidden, int4)
        self.gate, self.up = Linear(hidden, inner, int4), Linear(hidden, inner, int4)
        self.down = Linear(inner, hidden, int4)

    def forward(self, x: nn.Tensor, cache: PagedKVCache, index: int) -> nn.Tensor:
        qkv, tokens = self.qkv(self.norms[0](x)), x.shape[0]
        qkv = qkv.reshape(1, tokens, qkv.shape[1] // self.dim, self.dim)
        attended = cache.attention_with_fused_qkv(index, qkv, self.heads, self.dim**-0.5)
        x += self.out(attended.reshape(tokens, self.heads * self.dim))
        normed = self.norms[1](x)
        return x + self.down(nn.silu(self.gate(normed)) * self.up(normed))


def norm(config: Any) -> nn.RMSNorm:
    return nn.RMSNorm(config.hidden_size, -1, config.rms_norm_eps, bias=False, dtype=DTYPE)


class Network(nn.Module):
    def __init__(self, config: Any, target: tvm.target.Target, context: int, int4: bool) -> None:
        self.config, self.target, self.context = config, target, context
        self.embedding = nn.Embedding(config.vocab_size, config.hidden_size, DTYPE)
        self.layers = nn.ModuleList([Layer(config, int4) for _ in range(config.num_hidden_layers)])
        self.norm = norm(config)
        self.head = nn.Parameter((config.vocab_size, config.hidden_size), DTYPE)

    def prefill(self, ids: nn.Tensor, cache: PagedKVCache) -> nn.Tensor:
        x = self.embedding(ids)
        for index, layer in enumerate(self.layers):
            x = layer(x, cache, index)
        return product(self.norm(last_row(x)), self.head)

    decode = prefill

    def create_cache(self) -> PagedKVCache:
        config, rope = self.config, self.config.rope_parameters
        return TIRPagedKVCache(
            attn_kind="mha",
            max_batch_size=1,
            max_total_seq_len=self.context,
            prefill_chunk_size=self.context,
            page_size=16,
            support_sliding_window=0,
            layer_partition=relax.ShapeExpr([0, len(self.layers)]),
            num_hidden_layers=len(self.layers),
            num_attention_heads=config.num_attention_heads,
            num_key_value_heads=config.num_key_value_heads,
            qk_head_dim=config.head_dim,
            v_head_dim=config.head_dim,
            mla_original_qk_head_dim=0,
            mla_original_v_head_dim=0,
            rope_mode=RopeMode.NORMAL,
            rope_scale=1,
            rope_theta=float(rope["rope_theta"]),
            rope_scaling={} if rope["rope_type"] == "default" else rope,
            rope_ext_factors=relax.prim_value(0),
            rotary_dim=config.head_dim,
            enable_disaggregation=False,
            dtype=DTYPE,
            target=self.target,
        )


class Llama(LanguageModel):
    def __init__(
        self, config: Any, target: tvm.target.Target, context: int = 2048, int4: bool = False
    ) -> None:
        if config.attention_bias or config.mlp_bias or config.hidden_act != "silu":
            raise ValueError("config must describe a Llama with SiLU and no biases")
        if config.rope_parameters["rope_type"] not in ("default", "llama3"):
            raise ValueError(f"rope_type must be default or llama3, got {config.rope_parameters}")
        super().__init__(target)
        self.config, self.int4, self.context = config, int4, context
        cache = {"cache": nn.spec.Object(PagedKVCache), **PACKED}
        functions = {
            "prefill": {"ids": nn.spec.Tensor(["tokens"], "int32"), **cache},
            "decode": {"ids": nn.spec.Tensor([1], "int32"), **cache},
            "create_cache": {"$": {"param_mode": "none", "effect_mode": "none"}},
        }
        self.module, _ = Network(config, target, context, int4).export_tvm(functions)

    def convert(self, state_dict: Weights) -> Iterator[torch.Tensor]:
        def weight(name: str) -> torch.Tensor:
            if name.endswith("qkv_proj"):
                return torch.cat([weight(name.replace("qkv", f"self_attn.{p}")) for p in "qkv"])
            return state_dict[f"{name}.weight"].half()

        yield weight("model.embed_tokens")
        for layer in (f"model.layers.{index}" for index in range(self.config.num_hidden_layers)):
            yield from (weight(f"{layer}.{name}_layernorm") for name in ("input", "post_attention"))
            for matrix in (weight(f"{layer}.{name}_proj") for name in PROJECTIONS):
                if self.int4:
                    parts = tir_kernels.quantize_q4(matrix.cpu().numpy(), group=GROUP)
                    yield from map(torch.from_numpy, parts)
                else:
                    yield matrix
        yield from map(weight, ("model.norm", "lm_head"))

    def reset(self) -> None:
        self.cache, self.length = self.machine["create_cache"](), 0
        self.tell_cache("add_sequence", 0)

    def tell_cache(self, verb: str, *arguments: Any) -> None:
        tvm.get_global_func(f"vm.builtin.kv_state_{verb}")(self.cache, *arguments)

    def call(self, function: Any, ids: tvm.runtime.Tensor) -> tvm.runtime.Tensor:
        if self.length + ids.shape[0] > self.context:
            raise ValueError(f"the text must be at most {self.context} tokens, the context's size")
        self.length += ids.shape[0]
        self.tell_cache("begin_forward", tvm_ffi.Shape([0]), tvm_ffi.Shape(ids.shape))
        logits = function(ids, self.cache, self.weights)
        self.tell_cache("end_forward")
        return logits
