"""A Mamba-2 model: the fused scan for a prompt, and the one-token step after it."""

from collections.abc import Iterator
from typing import Any

import torch
import tvm
from language_model import DTYPE, PACKED, LanguageModel, Weights, last_row, product
from tvm import te, tirx
from tvm.relax.frontend import nn

from tirsched import relax_ops


def norm(x: nn.Tensor, weight: nn.Tensor, epsilon: float, groups: int = 1) -> nn.Tensor:
    if groups == 1:
        return nn.rms_norm(x, weight, -1, epsilon).astype(DTYPE)
    size = x.shape[1] // groups
    normed = nn.rms_norm(x.reshape(x.shape[0], groups, size), nn.ones([size], x.dtype), -1, epsilon)
    return normed.reshape(*x.shape) * weight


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
        """A row of the projection holds z, then x, B and C before their convolution, then dt."""
        config, tokens, epsilon = self.config, x.shape[0], self.config.layer_norm_epsilon
        rows = product(norm(x, self.norm, epsilon), self.into).astype(DTYPE)
        xbc = nn.tensor_expr_op(self.convolve, "convolve", [rows, past, self.taps, self.conv_bias])
        past = nn.tensor_expr_op(self.remember, "remember", [rows, past])
        dt = nn.tensor_expr_op(self.step_sizes, "step_sizes", [rows])
        options = dict(
            D=self.D, dt_bias=self.dt_bias, softplus=True, dt_limit=config.time_step_limit
        )
        if isinstance(tokens, int):
            y, state = relax_ops.ssd_step(state, xbc, dt, self.A, z=rows, **options)
        else:
            xbc, dt, rows = (tensor.reshape(1, *tensor.shape) for tensor in (xbc, dt, rows))
            options |= dict(dim=config.head_dim, state_size=config.state_size, final_states=True)
            y, state = relax_ops.ssd(xbc, dt, self.A, z=rows, initial_states=state, **options)
        y = norm(y.reshape(tokens, self.inner), self.gated_norm, epsilon, config.n_groups)
        return [x + product(y, self.out).astype(x.dtype), past, state]

    def earlier(self, rows: te.Tensor, past: te.Tensor, t: tirx.Expr, c: tirx.Expr) -> tirx.Expr:
        """Channel `c` of the remembered tokens and then the new ones."""
        count = past.shape[0]
        return tirx.if_then_else(t < count, past[t, c], rows[t - count, self.inner + c])

    def convolve(
        self, rows: te.Tensor, past: te.Tensor, taps: te.Tensor, bias: te.Tensor
    ) -> te.Tensor:
        def element(t: tirx.Var, c: tirx.Var) -> tirx.Expr:
            total = bias[c].astype("float32")
            for tap in range(self.config.conv_kernel):
                value = self.earlier(rows, past, t + tap, c)
                total += taps[tap, c].astype("float32") * value.astype("float32")
            return (total * tirx.sigmoid(total)).astype(DTYPE)

        return te.compute((rows.shape[0], self.channels), element)

    def remember(self, rows: te.Tensor, past: te.Tensor) -> te.Tensor:
        return te.compute(past.shape, lambda t, c: self.earlier(rows, past, t + rows.shape[0], c))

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
        x = norm(last_row(x), self.norm, self.config.layer_norm_epsilon)
        return product(x, self.head), following

    decode = prefill


class Mamba2(LanguageModel):
    def __init__(self, config: Any, target: tvm.target.Target) -> None:
        if config.use_bias or not config.use_conv_bias or config.hidden_act != "silu":
            raise ValueError("config must describe a Mamba-2 with SiLU, and a bias in conv1d alone")
        super().__init__(target)
        self.network = network = Network(config)
        past = [config.conv_kernel - 1, network.layers[0].channels], DTYPE
        state = [1, config.num_heads, config.head_dim, config.state_size], "float32"
        self.state_types = [past, state] * config.num_hidden_layers
        rest = {"states": tuple(nn.spec.Tensor(*kind) for kind in self.state_types), **PACKED}
        self.module, _ = network.export_tvm(
            {
                "prefill": {"ids": nn.spec.Tensor(["tokens"], "int32"), **rest},
                "decode": {"ids": nn.spec.Tensor([1], "int32"), **rest},
            }
        )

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
            for shape, dtype in self.state_types
        ]

    def call(self, function: Any, ids: tvm.runtime.Tensor) -> tvm.runtime.Tensor:
        logits, self.states = function(ids, self.states, self.weights)
        return logits
