"""Continues a text with a Llama, Mixtral, Qwen3-MoE or Mamba-2 checkpoint.

It needs `transformers`.
"""

import argparse
import itertools
from pathlib import Path

import transformers
import tvm
from language_model import LanguageModel
from llama_model import Llama
from mamba2_model import Mamba2

import tirsched

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt", nargs="?", default="The capital of France is")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder")
parser.add_argument("--tokens", type=int, default=24, help="the most to generate")
parser.add_argument("--int4", action="store_true", help="quantise a transformer's weights")
parser.add_argument("--logs", metavar="DIR", help="tuning logs to prefer to the shipped ones")
parser.add_argument("--save", metavar="FILE", type=Path, help="write the module, for tirsched tune")
parser.add_argument("--report", action="store_true", help="say what schedules each function")
arguments = parser.parse_args()

tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
prompt = tokenizer(arguments.prompt).input_ids
if not prompt or arguments.tokens < 1:
    parser.error("the prompt must have a token, and --tokens must be at least 1")
config = transformers.AutoConfig.from_pretrained(arguments.model)
target = tvm.target.Target.from_device(tvm.cuda() if tvm.cuda().exist else tvm.cpu())
if config.model_type in ("llama", "mixtral", "qwen3_moe"):
    model: LanguageModel = Llama(config, target, len(prompt) + arguments.tokens, arguments.int4)
elif config.model_type == "mamba2" and not arguments.int4:
    model = Mamba2(config, target)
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
tokens = model.generate(prompt, arguments.tokens)
text = itertools.takewhile(lambda token: token != tokenizer.eos_token_id, tokens)
print(tokenizer.decode([*prompt, *text], skip_special_tokens=True))
