"""Continues texts with a Llama, Mixtral, Qwen3-MoE or Mamba-2 checkpoint.

It needs `transformers`.
"""

import argparse
import sys
import time
from pathlib import Path

import torch
import transformers
import tvm
from language_model import LanguageModel
from llama_model import Llama
from mamba2_model import Mamba2
from sampling import Sampler

import tirsched

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompts", nargs="*", default=["The capital of France is"], help="one batch")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder")
parser.add_argument("--tokens", type=int, default=24, help="the most to generate")
parser.add_argument("--temperature", type=float, default=0, help="0, the default, is greedy")
parser.add_argument("--top-k", type=int, help="draw from this many of the likeliest tokens")
parser.add_argument("--top-p", type=float, default=1, help="and from the fewest with this mass")
parser.add_argument("--seed", type=int, help="repeats the draws")
parser.add_argument("--int4", action="store_true", help="quantise a transformer's weights")
parser.add_argument("--logs", metavar="DIR", help="tuning logs to prefer to the shipped ones")
parser.add_argument("--save", metavar="FILE", type=Path, help="write the module, for tirsched tune")
parser.add_argument("--report", action="store_true", help="say what schedules each function")
arguments = parser.parse_args()

try:
    sample = Sampler(arguments.temperature, arguments.top_k, arguments.top_p)
except ValueError as error:
    parser.error(str(error))
if not sample.temperature and (sample.top_k or sample.top_p < 1):
    parser.error("--top-k and --top-p need a --temperature above 0")
tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
prompts = tokenizer(arguments.prompts).input_ids
if not all(prompts) or arguments.tokens < 1:
    parser.error("each prompt must have a token, and --tokens must be at least 1")
config = transformers.AutoConfig.from_pretrained(arguments.model)
target = tvm.target.Target.from_device(tvm.cuda() if tvm.cuda().exist else tvm.cpu())
if config.model_type in ("llama", "mixtral", "qwen3_moe"):
    context = max(map(len, prompts)) + arguments.tokens
    model: LanguageModel = Llama(config, target, context, arguments.int4, len(prompts))
elif config.model_type == "mamba2" and not arguments.int4:
    model = Mamba2(config, target, len(prompts))
else:
    parser.error(
        f"--model must be a llama, mixtral or qwen3_moe, or a mamba2 without --int4,"
        f" got {config.model_type}"
    )

if arguments.save:
    arguments.save.write_text(tvm.ir.save_json(model.module))
if arguments.report:
    print(tirsched.report(model.module, target, logs=arguments.logs))
checkpoint = transformers.AutoModelForCausalLM.from_pretrained(arguments.model)
model.load(model.build(arguments.logs), checkpoint.state_dict())

if arguments.seed is not None:
    torch.manual_seed(arguments.seed)
texts, unfinished, times = [[*prompt] for prompt in prompts], {*range(len(prompts))}, []
for tokens in model.generate(prompts, arguments.tokens, sample):
    times.append(time.perf_counter())
    unfinished = {at for at in unfinished if tokens[at] != tokenizer.eos_token_id}
    if not unfinished:
        break
    for at in unfinished:
        texts[at].append(tokens[at])
print(*tokenizer.batch_decode(texts, skip_special_tokens=True), sep="\n\n")
# The first two steps load the kernels of `prefill` and `decode`.
if (steps := len(times) - 2) > 0:
    rate = len(prompts) * steps / (times[-1] - times[1])
    print(
        f"{rate:.1f} tokens/s on the {'GPU' if model.device == 'cuda' else 'CPU'}", file=sys.stderr
    )
