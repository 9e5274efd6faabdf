"""Times transformers' models, unmodified, beside eager PyTorch and `torch.compile`."""

import argparse
import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers as hf
import tvm
from rows import print_rows
from torch import Tensor
from transformers.models.whisper.modeling_whisper import WhisperEncoder
from tvm import relax

import tirsched
from tirsched._measure.timing import Replay, compare
from tirsched._targets import target_for

WORDS = 4096
Inputs = dict[str, Tensor]


class Model(NamedTuple):
    make: Callable[[], Any]
    inputs: Callable[[], Inputs]
    dtype: torch.dtype = torch.float16


def tokens(batch: int, length: int) -> Callable[[], Inputs]:
    return lambda: {"input_ids": torch.randint(WORDS, (batch, length))}


def padded() -> Inputs:
    """Each text fills between half of its row and all of it."""
    mask = torch.arange(512) < torch.randint(256, 513, (32, 1))
    return tokens(32, 512)() | {"attention_mask": mask.long()}


def decoder(kind: str, width: int, inner: int, heads: tuple[int, int, int], **more: Any) -> Model:
    sizes = dict(
        zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)
    )
    sizes |= {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": 2}
    config = hf.AutoConfig.for_model(kind, vocab_size=WORDS, use_cache=False, **sizes, **more)
    return Model(lambda: hf.AutoModel.from_config(config), tokens(2, 2048), torch.bfloat16)


WHISPER = {"d_model": 1280, "encoder_attention_heads": 20, "encoder_ffn_dim": 5120}
MODELS = {
    "llama": decoder("llama", 4096, 14336, (32, 8, 128)),
    "qwen3": decoder("qwen3", 2560, 9728, (32, 8, 128)),
    "gemma2-eager": decoder("gemma2", 2304, 9216, (8, 4, 256), attn_implementation="eager"),
    "gpt2": Model(
        lambda: hf.GPT2Model(hf.GPT2Config(n_layer=2, vocab_size=WORDS, use_cache=False)),
        tokens(8, 1024),
    ),
    "bert": Model(
        lambda: hf.BertModel(hf.BertConfig(num_hidden_layers=2, vocab_size=WORDS)), padded
    ),
    "vit": Model(
        lambda: hf.ViTModel(hf.ViTConfig(num_hidden_layers=2)),
        lambda: {"pixel_values": torch.randn(64, 3, 224, 224).half()},
    ),
    "whisper": Model(
        lambda: WhisperEncoder(hf.WhisperConfig(**WHISPER, encoder_layers=2, num_mel_bins=128)),
        lambda: {"input_features": torch.randn(4, 128, 3000).half()},
    ),
}


def made(name: str, device: str = "cuda") -> tuple[Any, Inputs]:
    torch.manual_seed(0)
    with torch.device(device):
        model, inputs = MODELS[name].make().eval().requires_grad_(False), MODELS[name].inputs()
    for weight in model.parameters():  # as a checkpoint loads: rotary frequencies stay float32
        weight.data = weight.data.to(MODELS[name].dtype)
    return model, inputs


def imported(model: Any, inputs: Inputs, dynamic: bool) -> tuple[tvm.IRModule, list[Any]]:
    """`dynamic` leaves the batch open, and the length of a text."""
    axes = {
        name: dict.fromkeys(range(1 if x.is_floating_point() else 2), torch.export.Dim.AUTO)
        for name, x in inputs.items()
    }
    program = torch.export.export(model, (), inputs, dynamic_shapes=axes if dynamic else None)
    mod, weights = relax.frontend.detach_params(
        tirsched.from_torch(program, keep_params_as_input=True)
    )
    return mod, weights["main"]


def ours(model: Any, inputs: Inputs, dynamic: bool) -> Callable[[], Tensor]:
    (mod, weights), target = imported(model, inputs, dynamic), target_for(None)
    executable = tvm.compile(mod, target, relax_pipeline=tirsched.pipeline(target))
    main = relax.VirtualMachine(executable, tvm.cuda())["main"]

    def call() -> Tensor:
        out = main(*inputs.values(), *weights)
        return torch.from_dlpack(out if hasattr(out, "shape") else out[0])

    return call


def contenders(model: Any, inputs: Inputs) -> dict[str, Callable[[], Tensor]]:
    compiled = torch.compile(model, dynamic=False)
    return {
        "static": ours(model, inputs, False),
        "dynamic": ours(model, inputs, True),
        "eager": lambda: model(**inputs)[0],
        "torch.compile": lambda: compiled(**inputs)[0],
    }


class Launched(Replay):
    """A call from the host, in place of a graph."""

    def __init__(self, call: Callable[[], Tensor], sets: object) -> None:
        self.calls, self._call = 1, call

    def replay(self) -> None:
        self._call()


@torch.no_grad()
def measure(name: str) -> dict[str, Any]:
    torch.backends.cudnn.benchmark = True
    model, inputs = made(name)
    wide = {key: x.float() if x.is_floating_point() else x for key, x in inputs.items()}
    exact, calls = copy.deepcopy(model).float()(**wide)[0], contenders(model, inputs)
    for call in calls.values():  # Relax keeps its last result, so its pool grows on a second call
        call()
    errors = {key: float((call() - exact).norm() / exact.norm()) for key, call in calls.items()}
    if not max(errors.values()) <= 1.25 * errors["eager"]:
        raise RuntimeError(f"hf:{name}: a result is less accurate than eager PyTorch's: {errors}")
    replays = {key: Replay(call, [()]) for key, call in calls.items() if key != "eager"}
    # Under capture transformers builds masks that it would leave out, so eager runs both ways.
    replays["eager"] = Launched(calls["eager"], [()])
    if model.config._attn_implementation != "eager":  # whose mask has a copy that no graph holds
        replays["eager in a graph"] = Replay(calls["eager"], [()])
    seconds = compare([*replays.values()])
    us = {key: round(one * 1e6, 1) for key, one in zip(replays, seconds, strict=True)}
    peers = {key: one for key, one in us.items() if key not in ("static", "dynamic")}
    return {
        "workload": f"hf:{name}",
        "us": us["static"],
        "dynamic_us": us["dynamic"],
        "peer": "pytorch",
        "peer_us": min(peers.values()),
        "peers": peers,
        "error": float(f"{errors['static']:.3g}"),
        "gpu": torch.cuda.get_device_name(),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=MODELS)
    print_rows(
        parser, lambda given: (measure(name) for name in MODELS if given.only in (None, name))
    )
