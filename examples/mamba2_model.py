"""A Mamba-2 model: the fused scan for a prompt, and the one-token step after it."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import torch
import tvm
from language_model import DTYPE, PACKED, LanguageModel, Weights, last_row, product, with_greedy
from tvm import te, tirx
from tvm.relax.frontend import nn

from tirsched import relax_ops

Index: TypeAlias = int | tirx.Expr


def norm(x: nn.Tensor, weight: nn.Tensor, epsilon: float, groups: int = 1) -> nn.Tensor:
    if groups == 1:
        return nn.rms_norm(x, weight, -1, epsilon).astype(DTYPE)
    size = x.shape[1] // groups
    normed = nn.rms_norm(x.reshape(x.shape[0], groups, size), nn.ones([size], x.dtype), -1, epsilon)
    return normed.reshape(*x.shape) * weight


def is_step(rows: nn.Tensor | te.Tensor) -> bool:
    return isinstance(rows.shape[0], int | tirx.IntImm)


class Layer(nn.Module):
    def __init__(self, config: Any, residual: str) -> None:
        self.config, heads = config, config.num_heads
        self.inner = heads * config.head_dim
        self.channels = self.inner + 2 * config.n_groups * config.state_size
        self.norm = nn.Parameter([config.hidden_size], residual)
        self.into = nn.Parameter([self.inner + self.channels + heads, config.hidden_size], DTYPE)
        self.taps = nn.Parameter([config.conv_kernel, self.channels], DTYPE)
        self.conv_bias = nn.Parameter([self.channels], DTYPE)
        self.A, self.D, self.dt_bias = (nn.Parameter([heads], "float32") for _ in range(3))
        self.gated_norm = nn.Parameter([self.inner], DTYPE)
        self.out = nn.Parameter([config.hidden_size, self.inner], DTYPE)

    def forward(self, x: nn.Tensor, past: nn.Tensor, state: nn.Tensor) -> list[nn.Tensor]:
        """A row of the projection holds z, then x, B and C before their convolution, then dt.

        `x` is one sequence's prompt, or a fixed number of rows with one token of each sequence.
        """
        config, tokens, epsilon = self.config, x.shape[0], self.config.layer_norm_epsilon
        rows = product(norm(x, self.norm, epsilon), self.into).astype(DTYPE)
        xbc = nn.tensor_expr_op(self.convolve, "convolve", [rows, past, self.taps, self.conv_bias])
        past = nn.tensor_expr_op(self.remember, "remember", [rows, past])
        dt = nn.tensor_expr_op(self.step_sizes, "step_sizes", [rows])
        options = dict(
            D=self.D, dt_bias=self.dt_bias, softplus=True, dt_limit=config.time_step_limit
        )
        if is_step(x):
            y, state = relax_ops.ssd_step(state, xbc, dt, self.A, z=rows, **options)
        else:
            xbc, dt, rows = (tensor.reshape(1, *tensor.shape) for tensor in (xbc, dt, rows))
            options |= dict(dim=config.head_dim, state_size=config.state_size, final_states=True)
            y, state = relax_ops.ssd(xbc, dt, self.A, z=rows, initial_states=state, **options)
        y = norm(y.reshape(tokens, self.inner), self.gated_norm, epsilon, config.n_groups)
        return [x + product(y, self.out).astype(x.dtype), past, state]

    def earlier(
        self, rows: te.Tensor, past: te.Tensor, sequence: Index, t: Index, c: Index
    ) -> tirx.Expr:
        """Channel `c` of a sequence's remembered tokens and then its new ones."""
        count = self.config.conv_kernel - 1
        old, new = past[sequence * count + t, c], rows[sequence + t - count, self.inner + c]
        return tirx.if_then_else(t < count, old, new)

    def convolve(
        self, rows: te.Tensor, past: te.Tensor, taps: te.Tensor, bias: te.Tensor
    ) -> te.Tensor:
        def element(row: tirx.Var, c: tirx.Var) -> tirx.Expr:
            sequence, t = (row, 0) if is_step(rows) else (0, row)
            total = bias[c].astype("float32")
            for tap in range(self.config.conv_kernel):
                value = self.earlier(rows, past, sequence, t + tap, c)
                total += taps[tap, c].astype("float32") * value.astype("float32")
            return (total * tirx.sigmoid(total)).astype(DTYPE)

        return te.compute((rows.shape[0], self.channels), element)

    def remember(self, rows: te.Tensor, past: te.Tensor) -> te.Tensor:
        count = self.config.conv_kernel - 1

        def element(at: tirx.Var, c: tirx.Var) -> tirx.Expr:
            if is_step(rows):
                return self.earlier(rows, past, at // count, at % count + 1, c)
            return self.earlier(rows, past, 0, at + rows.shape[0], c)

        return te.compute(past.shape, element)

    def step_sizes(self, rows: te.Tensor) -> te.Tensor:
        first = self.inner + self.channels
        return te.compute((rows.shape[0], self.config.num_heads), lambda t, h: rows[t, first + h])


class Network(nn.Module):
    def __init__(self, config: Any) -> None:
        self.config, self.residual = config, "float32" if config.residual_in_fp32 else DTYPE
        self.embedding = nn.Embedding(config.vocab_size, config.hidden_size, DTYPE)
        count = config.num_hidden_layers
        self.layers = nn.ModuleList([Layer(config, self.residual) for _ in range(count)])
        self.norm = nn.Parameter([config.hidden_size], self.residual)
        self.head = nn.Parameter([config.vocab_size, config.hidden_size], DTYPE)

    def prefill(self, ids: nn.Tensor, states: tuple[nn.Tensor, ...]) -> Any:
        x, following = self.embedding(ids).astype(self.residual), []
        for layer, past, state in zip(self.layers, states[::2], states[1::2], strict=True):
            x, *changed = layer(x, past, state)
            following += changed
        x = norm(x if is_step(x) else last_row(x), self.norm, self.config.layer_norm_epsilon)
        return product(x, self.head), following

    decode = prefill


class Mamba2(LanguageModel):
    def __init__(self, config: Any, target: tvm.target.Target, batch: int = 1) -> None:
        if config.use_bias or not config.use_conv_bias or config.hidden_act != "silu":
            raise ValueError("config must describe a Mamba-2 with SiLU, and a bias in conv1d alone")
        super().__init__(target, batch)
        self.network = Network(config)
        functions = {
            name: {
                "ids": nn.spec.Tensor([tokens], "int32"),
                "states": tuple(nn.spec.Tensor(*kind) for kind in self.state_types(sequences)),
                **PACKED,
            }
            for name, tokens, sequences in [("prefill", "tokens", 1), ("decode", batch, batch)]
        }
        self.module = with_greedy(self.network.export_tvm(functions)[0])

    def state_types(self, sequences: int) -> list[tuple[list[int], str]]:
        config = self.network.config
        past = [sequences * (config.conv_kernel - 1), self.network.layers[0].channels], DTYPE
        state = [sequences, config.num_heads, config.head_dim, config.state_size], "float32"
        return [past, state] * len(self.network.layers)

    def convert(self, state_dict: Weights) -> Iterator[torch.Tensor]:
        residual = getattr(torch, self.network.residual)
        yield state_dict["backbone.embeddings.weight"].half()
        for layer in (f"backbone.layers.{index}" for index in range(len(self.network.layers))):
            mixer = {n.removeprefix(f"{layer}.mixer."): w for n, w in state_dict.items()}
            yield state_dict[f"{layer}.norm.weight"].to(residual)
            yield mixer["in_proj.weight"].half()
            yield from (mixer["conv1d.weight"][:, 0].T.half(), mixer["conv1d.bias"].half())
            yield from (-mixer["A_log"].float().exp(), mixer["D"].float(), mixer["dt_bias"].float())
            yield from (mixer["norm.weight"].half(), mixer["out_proj.weight"].half())
        yield state_dict["backbone.norm_f.weight"].to(residual)
        yield state_dict["lm_head.weight"].half()

    def reset(self) -> None:
        self.states = [
            self.tensor(torch.zeros(shape, dtype=getattr(torch, dtype), device=self.device))
            for shape, dtype in self.state_types(self.batch)
        ]

    def run_prefill(self, prompts: list[tvm.runtime.Tensor]) -> list[tvm.runtime.Tensor]:
        if self.batch == 1:  # the states need no copying
            return [self.call("prefill", prompts[0])]
        parts = zip(*(torch.from_dlpack(s).chunk(self.batch) for s in self.states), strict=True)
        all_logits = []
        for ids, own in zip(prompts, parts, strict=True):
            logits, changed = self.machine["prefill"](ids, [*map(self.tensor, own)], self.weights)
            all_logits.append(logits)
            for part, state in zip(own, changed, strict=True):
                part.copy_(torch.from_dlpack(state))
        return all_logits

    def run_decode(self, tokens: torch.Tensor) -> torch.Tensor:
        return torch.from_dlpack(self.call("decode", self.tensor(tokens, torch.int32)))

    def call(self, name: str, ids: tvm.runtime.Tensor) -> tvm.runtime.Tensor:
        logits, self.states = self.machine[name](ids, self.states, self.weights)
        return logits
