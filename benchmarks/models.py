"""Times whole models on random float16 weights, beside their peers and stock TVM."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
import tvm
from transformers.models.mamba2 import modeling_mamba2

from tirsched._results import read_rows, update_row
from tirsched._targets import present_arch, require_gpu, target_for

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from feed_forward import GROUP
from language_model import LanguageModel
from llama_model import Llama
from mamba2_model import Mamba2

CONFIGS = {
    "llama3-8b": transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        rms_norm_eps=1e-5,
        rope_parameters={"rope_type": "default", "rope_theta": 5e5},
    ),
    "llama3.2-1b": transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        rms_norm_eps=1e-5,
        rope_parameters={
            "rope_type": "llama3",
            "rope_theta": 5e5,
            "factor": 32.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    ),
    "mamba2-2.7b": transformers.Mamba2Config(
        vocab_size=50288,
        hidden_size=2560,
        num_hidden_layers=64,
        num_heads=80,
        head_dim=64,
        state_size=128,
        n_groups=1,
        initializer_range=0.02,
    ),
}
NAMES = *CONFIGS, "llama3-8b-int4"
ROUNDS, STEPS = 5, 16  # turns of each contender, and tokens decoded in a turn
Row = dict[str, Any]


def model_of(
    name: str, config: Any, target: tvm.target.Target, context: int = 2048, batch: int = 1
) -> LanguageModel:
    if config.model_type == "llama":
        return Llama(config, target, context, name.endswith("-int4"), batch)
    return Mamba2(config, target, batch)


def module_of(name: str, batch: int = 1) -> tvm.IRModule:
    config = CONFIGS[name.removesuffix("-int4")]
    return model_of(name, config, target_for("h100"), batch=batch).module


def round_to_int4(checkpoint: torch.nn.Module) -> None:
    """So that quantising changes nothing, and the peer's logits still check ours."""
    for name, weight in checkpoint.named_parameters():
        if name.endswith("_proj.weight"):
            groups = weight.view(-1, GROUP)
            steps = groups.abs().amax(1, keepdim=True) / 7
            groups.copy_((groups / steps).round() * steps)


def microseconds(call: Callable[[], object], calls: int = 1) -> float:
    """By the host's clock, so that launch gaps count. The pause lets the GPU's clocks recover."""
    torch.get_device_module().synchronize()
    time.sleep(0.2)
    start = time.perf_counter()
    for _ in range(calls):
        call()
    torch.get_device_module().synchronize()
    return (time.perf_counter() - start) * 1e6 / calls


def turn_of(model: LanguageModel, prompts: list[list[int]]) -> dict[str, float]:
    """Each decoded token goes back to the host, and is the next one's input."""
    model.reset()
    generated = model.generate(prompts, 1 + STEPS)
    return {
        "prefill": microseconds(lambda: next(generated)),
        "decode": microseconds(lambda: [*generated]) / STEPS,
    }


def medians(turn: Callable[[], dict[str, float]], rounds: int) -> dict[str, float]:
    _warm_up, *turns = (turn() for _ in range(1 + rounds))
    return {name: round(statistics.median(t[name] for t in turns), 1) for name in turns[0]}


def bytes_per_step(model: Llama, context: int) -> int:
    """The cache, and every weight but the embedding table."""
    config, weights = model.config, [torch.from_dlpack(w) for w in model.weights]
    cache = 4 * context * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return model.batch * cache + sum(weight.nbytes for weight in weights[1:])


def stock_times(model: LanguageModel, weights: Any, prompts: list[list[int]]) -> dict[str, float]:
    """Stock Dlight uses no tensor cores for sm_90a, so it gets the plain name."""
    target = model.target
    if target.kind.name == "cuda":
        target = tvm.target.Target({**target.export(), "arch": f"sm_{present_arch()}"})
    pipeline = tvm.relax.get_default_pipeline(target)
    model.load(tvm.compile(model.module, target, relax_pipeline=pipeline), weights)
    return medians(lambda: turn_of(model, prompts), 1)


@torch.inference_mode()
def measure(
    name: str,
    config: Any,
    target: tvm.target.Target,
    context: int,
    batch: int = 1,
    logs: str | None = None,
) -> Iterator[Row]:
    """A row for each phase, and then a Llama's again with stock TVM's time, which takes long."""
    device = "cuda" if target.kind.name == "cuda" else "cpu"
    torch.manual_seed(0)
    with torch.device(device):
        peer = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()
        ids = torch.randint(config.vocab_size, (batch, context))
    if int4 := name.endswith("-int4"):
        round_to_int4(peer)
    is_llama, prompts = config.model_type == "llama", ids.tolist()
    model = model_of(name, config, target, context + STEPS, batch)
    model.load(model.build(logs), peer.state_dict())

    exact = peer(ids, logits_to_keep=1).logits[:, -1].float()
    model.prefill(ids[:, :-1].tolist())
    got = {"decode": model.decode(ids[:, -1]).clone()}
    model.reset()
    got["prefill"] = model.prefill(prompts)

    peers = {"prefill": "transformers" if is_llama else "transformers+mamba-ssm"}
    calls: dict[str, tuple[Callable[[], object], int]]  # each with its count in a turn
    calls = {peers["prefill"]: (lambda: int(peer(ids, logits_to_keep=1).logits.argmax()), 1)}
    if isinstance(model, Llama):
        memory = torch.ones(bytes_per_step(model, context) // 4, device=device)
        peers["decode"], calls["read"] = "read", (memory.sum, STEPS)
    times = medians(
        lambda: turn_of(model, prompts) | {n: microseconds(*call) for n, call in calls.items()},
        ROUNDS,
    )
    suffix = f",batch={batch}" if batch > 1 else ""
    rows = {
        phase: {
            "workload": f"model:{name},{phase},context={context}{suffix}",
            "us": times[phase],
            "peer": theirs,
            "peer_us": times[theirs],
            "peers": {theirs: times[theirs]},
            "error": float(f"{(got[phase] - exact).norm() / exact.norm():.3g}"),
            "gpu": torch.cuda.get_device_name() if device == "cuda" else "none",
        }
        for phase, theirs in peers.items()
    }
    yield from rows.values()
    if is_llama and batch == 1 and not int4:  # stock TVM has no scan, and cannot schedule ours
        stock = stock_times(model, peer.state_dict(), prompts)
        yield from (row | {"stock_us": stock[phase]} for phase, row in rows.items())


def use_triton_scan() -> None:
    """Without this, transformers may take its much slower PyTorch loops."""
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    # `patch` fails if transformers has renamed the function.
    mock.patch.object(modeling_mamba2, "mamba2_chunk_scan", mamba_chunk_scan_combined).start()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=NAMES)
    parser.add_argument("--context", type=int, default=4096, help="tokens in the prompt")
    parser.add_argument("--batch", type=int, default=1, help="sequences")
    parser.add_argument("--logs", metavar="DIR", help="logs to prefer to the shipped ones")
    parser.add_argument("--json", metavar="FILE", type=Path, help="update this file row by row")
    parser.add_argument("--save", metavar="FILE", type=Path, help="only write the module, to tune")
    arguments = parser.parse_args()
    if arguments.context < 3:
        parser.error(f"--context must be at least 3, got {arguments.context}")
    if arguments.batch < 1:
        parser.error(f"--batch must be at least 1, got {arguments.batch}")
    config = CONFIGS[arguments.model.removesuffix("-int4")]
    if arguments.save:
        arguments.save.write_text(tvm.ir.save_json(module_of(arguments.model, arguments.batch)))
        return
    if arguments.json:
        read_rows(arguments.json)
    require_gpu("the benchmark")
    if config.model_type == "mamba2":
        use_triton_scan()
    for row in measure(
        arguments.model,
        config,
        target_for(None),
        arguments.context,
        arguments.batch,
        arguments.logs,
    ):
        print(row, flush=True)
        if arguments.json:
            update_row(arguments.json, row)


if __name__ == "__main__":
    main()
