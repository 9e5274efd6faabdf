"""Llama, Mixtral or Qwen3-MoE on TVM's paged KV cache, in float16 or with int4 weights."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import tvm
import tvm_ffi
from feed_forward import Gated, Linear, Mixture, quantized
from language_model import DTYPE, PACKED, LanguageModel, Weights, last_row, product, with_greedy
from tvm import relax
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn.llm.kv_cache import PagedKVCache, RopeMode, TIRPagedKVCache

import tirsched

ROPE_TYPES = "default", "llama3"
PAGE = 16


class Layer(nn.Module):
    def __init__(self, config: Any, int4: bool) -> None:
        self.heads, self.dim, hidden = (
            config.num_attention_heads,
            head_dim(config),
            config.hidden_size,
        )
        self.ends = [self.heads, self.heads + config.num_key_value_heads]  # of Q's heads, and K's
        self.norms = nn.ModuleList([norm(config, hidden), norm(config, hidden)])
        count = 2 if config.model_type == "qwen3_moe" else 0
        self.head_norms = nn.ModuleList([norm(config, self.dim) for _ in range(count)])
        self.qkv = Linear(hidden, (self.heads + 2 * config.num_key_value_heads) * self.dim, int4)
        self.out = Linear(self.heads * self.dim, hidden, int4)
        self.mlp = (Gated if config.model_type == "llama" else Mixture)(config, int4)

    def forward(self, x: nn.Tensor, cache: PagedKVCache, index: int) -> nn.Tensor:
        qkv, tokens = self.qkv(self.norms[0](x)), x.shape[0]
        qkv = qkv.reshape(1, tokens, qkv.shape[1] // self.dim, self.dim)
        if len(self.head_norms):
            q, k, v = nn.split(qkv, self.ends, axis=2)
            qkv = nn.concat([self.head_norms[0](q), self.head_norms[1](k), v], dim=2)
        attended = cache.attention_with_fused_qkv(index, qkv, self.heads, self.dim**-0.5)
        x += self.out(attended.reshape(tokens, self.heads * self.dim))
        return x + self.mlp(self.norms[1](x))


def head_dim(config: Any) -> int:
    given = getattr(config, "head_dim", None)
    return int(given or config.hidden_size // config.num_attention_heads)


def norm(config: Any, width: int) -> nn.RMSNorm:
    return nn.RMSNorm(width, -1, config.rms_norm_eps, bias=False, dtype=DTYPE)


class Network(nn.Module):
    def __init__(
        self, config: Any, target: tvm.target.Target, context: int, int4: bool, batch: int
    ) -> None:
        self.config, self.target, self.context, self.batch = config, target, context, batch
        self.embedding = nn.Embedding(config.vocab_size, config.hidden_size, DTYPE)
        self.layers = nn.ModuleList([Layer(config, int4) for _ in range(config.num_hidden_layers)])
        self.norm = norm(config, config.hidden_size)
        self.head = nn.Parameter((config.vocab_size, config.hidden_size), DTYPE)

    def hidden(self, ids: nn.Tensor, cache: PagedKVCache) -> nn.Tensor:
        x = self.embedding(ids)
        for index, layer in enumerate(self.layers):
            x = layer(x, cache, index)
        return x

    def prefill(self, ids: nn.Tensor, cache: PagedKVCache) -> nn.Tensor:
        return product(self.norm(last_row(self.hidden(ids, cache))), self.head)

    def decode(self, ids: nn.Tensor, cache: PagedKVCache) -> nn.Tensor:
        return product(self.norm(self.hidden(ids, cache)), self.head)

    def create_cache(self) -> PagedKVCache:
        config, rope = self.config, self.config.rope_parameters
        return TIRPagedKVCache(
            attn_kind="mha",
            max_batch_size=self.batch,
            max_total_seq_len=self.batch * math.ceil(self.context / PAGE) * PAGE,
            prefill_chunk_size=max(self.context, self.batch),
            page_size=PAGE,
            support_sliding_window=0,
            layer_partition=relax.ShapeExpr([0, len(self.layers)]),
            num_hidden_layers=len(self.layers),
            num_attention_heads=config.num_attention_heads,
            num_key_value_heads=config.num_key_value_heads,
            qk_head_dim=head_dim(config),
            v_head_dim=head_dim(config),
            mla_original_qk_head_dim=0,
            mla_original_v_head_dim=0,
            rope_mode=RopeMode.NORMAL,
            rope_scale=1,
            rope_theta=float(rope["rope_theta"]),
            rope_scaling={} if rope["rope_type"] == "default" else rope,
            rope_ext_factors=relax.prim_value(0),
            rotary_dim=head_dim(config),
            enable_disaggregation=False,
            dtype=DTYPE,
            target=self.target,
        )


class Llama(LanguageModel):
    def __init__(
        self,
        config: Any,
        target: tvm.target.Target,
        context: int = 2048,
        int4: bool = False,
        batch: int = 1,
    ) -> None:
        others = "attention_bias", "mlp_bias", "sliding_window", "mlp_only_layers"
        if any(getattr(config, name, None) for name in others) or config.hidden_act != "silu":
            raise ValueError(f"config must have SiLU, and none of {', '.join(others)}")
        if config.rope_parameters["rope_type"] not in ROPE_TYPES:
            raise ValueError(f"rope_type must be default or llama3, got {config.rope_parameters}")
        super().__init__(target, batch)
        self.config, self.int4, self.context = config, int4, context
        cache = {"cache": nn.spec.Object(PagedKVCache), **PACKED}
        functions = {
            "prefill": {"ids": nn.spec.Tensor(["tokens"], "int32"), **cache},
            "decode": {"ids": nn.spec.Tensor([batch], "int32"), **cache},
            "create_cache": {"$": {"param_mode": "none", "effect_mode": "none"}},
        }
        network = Network(config, target, context, int4, batch)
        self.module = with_greedy(network.export_tvm(functions)[0])

    def convert(self, state_dict: Weights) -> Iterator[torch.Tensor]:
        def weight(name: str) -> torch.Tensor:
            return state_dict[name if name in state_dict else f"{name}.weight"].half()

        def stored(*matrices: torch.Tensor) -> Iterator[torch.Tensor]:
            for matrix in matrices:
                yield from quantized(matrix) if self.int4 else [matrix]

        yield weight("model.embed_tokens")
        for layer in (f"model.layers.{index}" for index in range(self.config.num_hidden_layers)):
            yield from (weight(f"{layer}.{name}_layernorm") for name in ("input", "post_attention"))
            if self.config.model_type == "qwen3_moe":
                yield from (weight(f"{layer}.self_attn.{name}_norm") for name in "qk")
            *qkv, out = (weight(f"{layer}.self_attn.{name}_proj") for name in "qkvo")
            yield from stored(torch.cat(qkv), out)
            names = ["gate", "up", "down"]
            if self.config.model_type != "llama":
                yield weight(f"{layer}.mlp.gate")
                names = ["experts.gate_up", "experts.down"]
            yield from stored(*(weight(f"{layer}.mlp.{name}_proj") for name in names))
        yield from map(weight, ("model.norm", "lm_head"))

    def start(self, executable: Any) -> None:
        self.cache, ids = self.machine["create_cache"](), self.tensor(torch.zeros(self.batch).int())
        arguments, self.tokens = (ids, self.cache, self.weights), torch.from_dlpack(ids)
        self.step = tirsched.StepGraph(executable, tvm.device(self.device), "decode", *arguments)
        self.reset()

    def reset(self) -> None:
        self.tell_cache("clear")
        self.lengths = [0] * self.batch
        for sequence in range(self.batch):
            self.tell_cache("add_sequence", sequence)

    def tell_cache(self, verb: str, *arguments: Any) -> None:
        tvm.get_global_func(f"vm.builtin.kv_state_{verb}")(self.cache, *arguments)

    def run_prefill(self, prompts: list[tvm.runtime.Tensor]) -> list[tvm.runtime.Tensor]:
        self.lengthen([ids.shape[0] for ids in prompts])
        results = []
        for sequence, ids in enumerate(prompts):
            # TVM's cache overwrites its tables without waiting for the kernels that read them.
            tvm.device(self.device).sync()
            with self.forward([sequence], ids.shape):
                results.append(self.machine["prefill"](ids, self.cache, self.weights))
        tvm.device(self.device).sync()
        return results

    def run_decode(self, tokens: torch.Tensor) -> torch.Tensor:
        self.lengthen(ones := [1] * self.batch)
        self.tokens.copy_(tokens)
        with self.forward([*range(self.batch)], ones):
            return torch.from_dlpack(self.step())

    def lengthen(self, counts: list[int]) -> None:
        lengths = [length + count for length, count in zip(self.lengths, counts, strict=True)]
        if max(lengths) > self.context:
            raise ValueError(f"the text must be at most {self.context} tokens, the context's size")
        self.lengths = lengths

    @contextmanager
    def forward(self, sequences: list[int], counts: list[int]) -> Iterator[None]:
        self.tell_cache("begin_forward", tvm_ffi.Shape(sequences), tvm_ffi.Shape(counts))
        yield
        self.tell_cache("end_forward")
