"""Times whole models on random float16 weights at batch 1, beside their peers and stock TVM."""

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
TUNED = (*CONFIGS, "llama3-8b-int4")
ROUNDS, STEPS = 5, 16  # turns of each contender, and tokens decoded in a turn
Row = dict[str, Any]


def module_of(name: str) -> tvm.IRModule:
    """Of one of `TUNED`."""
    config, target = CONFIGS[name.removesuffix("-int4")], target_for("h100")
    if config.model_type == "llama":
        return Llama(config, target, int4=name.endswith("-int4")).module
    return Mamba2(config, target).module


def microseconds(call: Callable[[], object], calls: int = 1) -> float:
    """By the host's clock, so that launch gaps count. The pause lets the GPU's clocks recover."""
    torch.get_device_module().synchronize()
    time.sleep(0.2)
    start = time.perf_counter()
    for _ in range(calls):
        call()
    torch.get_device_module().synchronize()
    return (time.perf_counter() - start) * 1e6 / calls


def turn_of(model: LanguageModel, tokens: list[int]) -> dict[str, float]:
    """Each decoded token goes back to the host, and is the next one's input."""
    model.reset()
    generated = model.generate(tokens, 1 + STEPS)
    return {
        "prefill": microseconds(lambda: next(generated)),
        "decode": microseconds(lambda: next(generated), STEPS),
    }


def medians(turn: Callable[[], dict[str, float]], rounds: int) -> dict[str, float]:
    _warm_up, *turns = (turn() for _ in range(1 + rounds))
    return {name: round(statistics.median(t[name] for t in turns), 1) for name in turns[0]}


def bytes_per_token(model: Llama, context: int) -> int:
    """The cache, and every weight but the embedding table."""
    config, weights = model.config, [torch.from_dlpack(w) for w in model.weights]
    cache = 4 * context * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return cache + sum(weight.nbytes for weight in weights[1:])


def stock_times(model: LanguageModel, weights: Any, tokens: list[int]) -> dict[str, float]:
    """Stock Dlight uses no tensor cores for sm_90a, so it gets the plain name."""
    target = model.target
    if target.kind.name == "cuda":
        target = tvm.target.Target({**target.export(), "arch": f"sm_{present_arch()}"})
    pipeline = tvm.relax.get_default_pipeline(target)
    model.load(tvm.compile(model.module, target, relax_pipeline=pipeline), weights)
    return medians(lambda: turn_of(model, tokens), 1)


@torch.inference_mode()
def measure(
    name: str, config: Any, target: tvm.target.Target, context: int, logs: str | None = None
) -> Iterator[Row]:
    """A row for each phase, and then a Llama's again with stock TVM's time, which takes long."""
    device = "cuda" if target.kind.name == "cuda" else "cpu"
    torch.manual_seed(0)
    with torch.device(device):
        peer = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()
        ids = torch.randint(config.vocab_size, (1, context))
    is_llama, tokens = config.model_type == "llama", ids[0].tolist()
    model = Llama(config, target, context + STEPS) if is_llama else Mamba2(config, target)
    model.load(model.build(logs), peer.state_dict())

    exact = peer(ids, logits_to_keep=1).logits[0, -1].float()
    model.logits(tokens[:-1])
    got = {"decode": model.logits(tokens[-1:]).clone()}
    model.reset()
    got["prefill"] = model.logits(tokens)

    peers = {"prefill": "transformers" if is_llama else "transformers+mamba-ssm"}
    calls: dict[str, tuple[Callable[[], object], int]]  # each with its count in a turn
    calls = {peers["prefill"]: (lambda: int(peer(ids, logits_to_keep=1).logits.argmax()), 1)}
    if isinstance(model, Llama):
        memory = torch.ones(bytes_per_token(model, context) // 4, device=device)
        peers["decode"], calls["read"] = "read", (memory.sum, STEPS)
    times = medians(
        lambda: turn_of(model, tokens) | {n: microseconds(*call) for n, call in calls.items()},
        ROUNDS,
    )
    rows = {
        phase: {
            "workload": f"model:{name},{phase},context={context}",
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
    if is_llama:  # stock TVM has no scan, and cannot schedule ours
        stock = stock_times(model, peer.state_dict(), tokens)
        yield from (row | {"stock_us": stock[phase]} for phase, row in rows.items())


def use_triton_scan() -> None:
    """Without this, transformers may take its much slower PyTorch loops."""
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    # `patch` fails if transformers has renamed the function.
    mock.patch.object(modeling_mamba2, "mamba2_chunk_scan", mamba_chunk_scan_combined).start()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=CONFIGS)
    parser.add_argument("--context", type=int, default=4096, help="tokens in the prompt")
    parser.add_argument("--logs", metavar="DIR", help="logs to prefer to the shipped ones")
    parser.add_argument("--json", metavar="FILE", type=Path, help="update this file row by row")
    parser.add_argument("--save", metavar="FILE", type=Path, help="only write the module, to tune")
    arguments = parser.parse_args()
    if arguments.context < 3:
        parser.error(f"--context must be at least 3, got {arguments.context}")
    config = CONFIGS[arguments.model]
    if arguments.save:
        arguments.save.write_text(tvm.ir.save_json(module_of(arguments.model)))
        return
    if arguments.json:
        read_rows(arguments.json)
    require_gpu("the benchmark")
    if config.model_type == "mamba2":
        use_triton_scan()
    for row in measure(
        arguments.model, config, target_for(None), arguments.context, arguments.logs
    ):
        print(row, flush=True)
        if arguments.json:
            update_row(arguments.json, row)


if __name__ == "__main__":
    main()
