"""Sentence embeddings from an ONNX model, Xenova/all-MiniLM-L6-v2, beside onnxruntime's.

It needs `onnx`, `onnxruntime`, `huggingface_hub` and `tokenizers`, and downloads 90 MB.
"""

import argparse
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import tvm
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx

import tirsched

MODEL, FILES = "Xenova/all-MiniLM-L6-v2", ("onnx/model.onnx", "tokenizer.json")
TEXTS = ["A cat sleeps on the sofa.", "The kitten naps on a couch all afternoon.", "Rates rose."]
LARGEST_ERROR = {"float32": 1e-4, "tf32": 5e-3, "float16": 5e-3}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--precision", choices=LARGEST_ERROR, default="float16")
parser.add_argument("--folder", type=Path, help=f"has {' and '.join(FILES)}; by default the hub's")
arguments = parser.parse_args()
folder = arguments.folder
if folder and (missing := [name for name in FILES if not (folder / name).is_file()]):
    parser.error(f"--folder must hold {missing[0]}")
model, vocabulary = (
    str(folder / name) if folder else hf_hub_download(MODEL, name) for name in FILES
)

tokenizer = Tokenizer.from_file(vocabulary)
tokenizer.enable_padding()
texts = tokenizer.encode_batch(TEXTS)
inputs = {
    "input_ids": np.array([text.ids for text in texts]),
    "attention_mask": np.array([text.attention_mask for text in texts]),
    "token_type_ids": np.array([text.type_ids for text in texts]),
}

mod = from_onnx(onnx.load(model))  # the batch and the length stay symbolic
if arguments.precision == "float16":
    mod = relax.transform.ToMixedPrecision(out_dtype="float32")(mod)
tirsched.use_pip_cuda()
device = tvm.cuda() if tvm.cuda().exist else tvm.cpu()
target = tvm.target.Target.from_device(device) if tvm.cuda().exist else tvm.target.Target("llvm")
passes = tirsched.pipeline(target, tf32=arguments.precision == "tf32")
main = relax.VirtualMachine(tvm.compile(mod, target, relax_pipeline=passes), device)["main"]
states = main(*(tvm.runtime.tensor(one, device) for one in inputs.values())).numpy()

(wanted,) = onnxruntime.InferenceSession(model).run(None, inputs)
error = np.linalg.norm(states - wanted) / np.linalg.norm(wanted)
print(f"{arguments.precision} on {target.kind.name}: {error:.1e} from onnxruntime")
if not error < LARGEST_ERROR[arguments.precision]:
    raise SystemExit("the results disagree")
vectors = (states * inputs["attention_mask"][..., None]).sum(1)
vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
for text, likeness in zip(TEXTS, vectors @ vectors[0], strict=True):
    print(f"{likeness:5.2f}  {text}")
