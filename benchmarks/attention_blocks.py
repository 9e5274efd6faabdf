"""Prints the table of default attention blocks in docs/attention.md. It needs no GPU."""

from tirsched import tir_kernels
from tirsched._plan import plan
from tirsched._targets import NAMED, target_for
from tirsched.schedules.core.choice import no_logs

COLUMNS = ("tile", "stages", "threads", "shared memory", "registers", "CTAs per SM")

print(f"| GPU | head size | {' | '.join(COLUMNS)} |")
print("|---" * (2 + len(COLUMNS)) + "|")
for name in NAMED:
    for dim in (32, 64, 96, 128, 192, 256):
        func = tir_kernels.attention(
            batch=4, q_len=4096, kv_len=4096, heads=16, dim=dim, causal=True
        )
        (choice,) = plan(func, target_for(name), no_logs).choices
        facts = choice.branch.case.explain(choice.config)
        print(f"| {name.upper()} | {dim} | {' | '.join(facts[column] for column in COLUMNS)} |")
