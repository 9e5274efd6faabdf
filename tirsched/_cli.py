"""The command line."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import tvm

import tirsched
from tirsched._logs.folder import read_manifest, shipped_folders
from tirsched._logs.reader import lookup_in, read_records
from tirsched._measure import require_torch
from tirsched._plan import Plan, cuda_source, plan
from tirsched._results import read_rows, update_row
from tirsched._targets import NAMED, present_arch, present_gpu, require_gpu, target_for
from tirsched._toolchain import compile_source, cuda_version, use_pip_cuda
from tirsched._workload import KERNELS, parse_workload
from tirsched.schedules._rule import no_logs


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    use_pip_cuda()
    try:
        arguments.run(arguments)
    except ModuleNotFoundError as error:
        print(f"tirsched: {error}; install tirsched[cuda,torch]", file=sys.stderr)
        return 1
    except (ValueError, RuntimeError, OSError) as error:
        print(f"tirsched: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tirsched", description=tirsched.__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    workload = f"KERNEL:key=value,... with a kernel among {', '.join(KERNELS)}"
    info = commands.add_parser("info", help="versions, the GPU and the shipped logs")
    show = commands.add_parser("show", help="explain a workload's schedule, or print a stage of it")
    build = commands.add_parser("compile", help="build a shared library; needs no GPU")
    tune = commands.add_parser("tune", help="measure candidates on this GPU into a log folder")
    bench = commands.add_parser("bench", help="check workloads, and time them beside their peers")
    for command, run in (
        (info, _info),
        (show, _show),
        (build, _compile),
        (tune, _tune),
        (bench, _bench),
    ):
        command.set_defaults(run=run)
    for command in (show, build):
        command.add_argument("workload", metavar="WORKLOAD", help=workload)
        command.add_argument("--target", choices=NAMED, help="default: h100")
    for command in (tune, bench):
        command.add_argument("workloads", metavar="WORKLOAD", nargs="+", help=f"{workload}[@a100]")
    for command in (show, build, bench):
        command.add_argument("--logs", metavar="DIR", help="logs to prefer to the shipped ones")
    show.add_argument("--stage", choices=("tir", "scheduled", "cuda"), help="also print this")
    build.add_argument("-o", "--output", metavar="FILE", type=Path, required=True)
    tune.add_argument("--logs", metavar="DIR", required=True, help="created if it is missing")
    tune.add_argument("--trials", type=int, default=32, help="for each workload (default: 32)")
    tune.add_argument(
        "--timeout", type=float, default=20, help="seconds a trial may run (default: 20)"
    )
    bench.add_argument("--json", metavar="FILE", type=Path, help="update this file row by row")
    bench.add_argument("--untuned", action="store_true", help="ignore all logs")
    bench.add_argument("--symbolic", action="store_true", help="build with symbolic lengths")
    return parser


def _info(arguments: argparse.Namespace) -> None:
    gpu = present_gpu()
    print(f"tirsched {tirsched.__version__}, TVM {tvm.__version__}")
    print(f"GPU: {gpu} (sm_{present_arch()})" if gpu else "GPU: none")
    print(f"kernels: {', '.join(KERNELS)}")
    for folder in shipped_folders():
        problems = {record.problem for record in read_records(folder)}
        print(f"logs: {folder.name}, {len(problems)} workloads, in {folder}")
        for run in read_manifest(folder)["runs"]:
            print("  " + ", ".join(f"{key} {value}" for key, value in run.items()))
    print(f"CUDA compiler: NVRTC {cuda_version()}")


def _plan(arguments: argparse.Namespace) -> Plan:
    workload = parse_workload(arguments.workload)
    if workload.form and arguments.target not in (None, workload.form):
        raise ValueError(f"--target {arguments.target} contradicts @{workload.form}")
    target = target_for(arguments.target or workload.form or "h100")
    return plan(workload.func(), target, lookup_in(arguments.logs))


def _show(arguments: argparse.Namespace) -> None:
    chosen = _plan(arguments)
    # With a stage, standard output holds that text alone.
    print(chosen.explain(), file=sys.stderr if arguments.stage else sys.stdout)
    if arguments.stage == "cuda":
        with chosen.target:
            print(cuda_source(chosen.build()))
    elif arguments.stage:
        print((chosen.func if arguments.stage == "tir" else chosen.scheduled).script())


def _compile(arguments: argparse.Namespace) -> None:
    chosen, output = _plan(arguments), arguments.output
    if output.suffix != ".so" or not output.parent.is_dir():
        raise ValueError(f"-o must be a .so file in a folder that exists, got {output}")
    with chosen.target:
        library = chosen.build()
    compiled = compile_source(cuda_source(library), chosen.choices[0].branch.case.gpu.arch)
    library.export_library(str(output))
    print(chosen.explain())
    print(f"wrote {output}: {', '.join(map(str, compiled.registers))} registers")
    if compiled.fault:
        print(f"warning: {compiled.fault}", file=sys.stderr)


def _tune(arguments: argparse.Namespace) -> None:
    best = tirsched.tune(
        arguments.workloads, arguments.logs, trials=arguments.trials, timeout=arguments.timeout
    )
    for workload, microseconds in best.items():
        print(f"{workload}  {microseconds:.2f} us")


def _bench(arguments: argparse.Namespace) -> None:
    workloads = [parse_workload(text) for text in arguments.workloads]
    for workload in workloads:
        workload.require_sizes()
    lookup = no_logs if arguments.untuned else lookup_in(arguments.logs)
    if arguments.json:
        read_rows(arguments.json)
    require_gpu("bench")
    require_torch("bench")
    from tirsched._measure.bench import measure

    print(present_gpu())
    for workload in workloads:
        row, peers = measure(workload, lookup, arguments.symbolic)
        beside = ", ".join(
            f"{name} {us:.2f} us ({us / row['us']:.2f}x)" for name, us in peers.items()
        )
        print(
            f"{workload.text}  {row['us']:.2f} us  {beside}  error {row['error']:.1e}", flush=True
        )
        if arguments.json:
            update_row(arguments.json, row)
