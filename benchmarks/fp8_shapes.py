"""Prints block-scaled fp8 TFLOPS on the 18 shapes for which DeepGEMM published H100 figures."""

import argparse
from collections.abc import Iterator

import tirsched
from tirsched._logs.reader import lookup_in
from tirsched._measure.bench import measure
from tirsched._targets import present_gpu, require_gpu
from tirsched._workload import parse_workload
from tirsched.schedules.core.choice import Lookup

ROWS = (64, 128, 4096)
PUBLISHED = {  # (n, k) to DeepGEMM's TFLOPS at each of ROWS, on an H100 SXM
    (2112, 7168): (194, 339, 1065),
    (24576, 1536): (282, 523, 1009),
    (32768, 512): (219, 355, 592),
    (7168, 16384): (328, 633, 1402),
    (4096, 7168): (270, 511, 1355),
    (7168, 2048): (271, 485, 1042),
}


def workload(m: int, n: int, k: int) -> str:
    return f"gemm_fp8:m={m},n={n},k={k}"


def table(lookup: Lookup) -> Iterator[str]:
    yield "| M | N x K | Ours | cuBLAS | DeepGEMM | as published |"
    yield "|--:|---|--:|--:|--:|--:|"
    for (n, k), published in PUBLISHED.items():
        for m, theirs in zip(ROWS, published, strict=True):
            row = measure(parse_workload(workload(m, n, k)), lookup)
            times = row["us"], *map(row["peers"].get, ("cublas-blockwise", "deepgemm"))
            rates = (f"{2 * m * n * k / us / 1e6:.0f}" if us else "" for us in times)
            yield f"| {m} | {n} x {k} | {' | '.join(rates)} | {theirs} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tune", metavar="DIR", help="tune the shapes into this folder first")
    logs = parser.parse_args().tune
    tirsched.use_pip_cuda()
    require_gpu("timing")
    print(present_gpu())
    if logs:
        tirsched.tune([workload(m, *shape) for shape in PUBLISHED for m in ROWS], logs)
    for line in table(lookup_in(logs)):
        print(line, flush=True)
