"""Tunes Qwen2-7B's down projection into a log folder (the argument), and compiles with it."""

import subprocess
import sys

import tvm

import tirsched

WORKLOAD = "gemv_q4:n=3584,k=18944,group=32"
logs = sys.argv[1] if len(sys.argv) > 1 else "my_logs"

if tvm.cuda().exist:
    print(tirsched.tune(WORKLOAD, logs, trials=32))
    # In a model, `tirsched.pipeline(target, logs=logs)` makes the same choice.
    subprocess.run(
        [sys.executable, "-m", "tirsched", "bench", WORKLOAD, "--logs", logs], check=True
    )
else:
    print("Tuning measures, so it needs a GPU, and there is none here.")
