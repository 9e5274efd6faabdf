"""The command line."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import tvm

import tirsched
from tirsched._build.progress import building
from tirsched._logs.folder import read_manifest, shipped_folders
from tirsched._logs.reader import lookup_in, read_records, untuned
from tirsched._measure import require_torch
from tirsched._plan import Plan, cuda_source, plan
from tirsched._report import kernels_of
from tirsched._results import read_rows, update_row
from tirsched._targets import NAMED, present_arch, present_gpu, require_gpu, target_for
from tirsched._toolchain import compile_source, cuda_version, require_host_compiler, use_pip_cuda
from tirsched._trace_script import trace_script
from tirsched._tuning.remote import tracker_address
from tirsched._tuning.runner import LocalGpu, this_machine
from tirsched._tuning.server import serve
from tirsched._workload import is_model, parse_model, parse_workload
from tirsched.tir_kernels._spec import KERNELS


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    use_pip_cuda()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _warn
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


def _warn(message: Warning | str, *place: object, **more: object) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tirsched", description=tirsched.__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    workload = f"KERNEL:key=value,... with a kernel among {', '.join(sorted(KERNELS))}"
    info = commands.add_parser("info", help="versions, the GPU and the shipped logs")
    show = commands.add_parser("show", help="explain a workload's schedule, or print a stage of it")
    build = commands.add_parser("compile", help="build a shared library; needs no GPU")
    tune = commands.add_parser("tune", help="measure candidates into a log folder")
    fit = commands.add_parser("calibrate", help="fit the defaults to this GPU, in a log folder")
    lend = commands.add_parser("serve", help="lend this GPU to tuners, through an RPC tracker")
    bench = commands.add_parser("bench", help="check workloads, and time them beside their peers")
    for command, run in (
        (info, _info),
        (show, _show),
        (build, _compile),
        (tune, _tune),
        (fit, _calibrate),
        (lend, _serve),
        (bench, _bench),
    ):
        command.set_defaults(run=run)
    either = f"{workload}, or a module that tvm.ir.save_json wrote to FILE.json"
    for command, text in ((show, either), (build, workload)):
        command.add_argument("workload", metavar="WORKLOAD", help=text)
        command.add_argument("--target", choices=NAMED, help="default: h100")
    for command, text in ((tune, either), (bench, workload)):
        command.add_argument(
            "workloads", metavar="WORKLOAD", nargs="+", help=f"{text}; it may end in @a100"
        )
    for command in (tune, lend):
        text = "register with it" if command is lend else "measure on its servers"
        command.add_argument(
            "--tracker", metavar="HOST:PORT", required=command is lend, help=f"TVM RPC: {text}"
        )
        command.add_argument("--key", default="tirsched", help="the servers' name at the tracker")
    lend.add_argument(
        "--host", default="127.0.0.1", help="whoever reaches it can run code (default: 127.0.0.1)"
    )
    lend.add_argument("--port", type=int, default=9091, help="the first to try (default: 9091)")
    for command in (show, build, bench):
        command.add_argument("--logs", metavar="DIR", help="logs to prefer to the shipped ones")
    show.add_argument(
        "--stage", choices=("tir", "trace", "scheduled", "cuda"), help="also print this"
    )
    build.add_argument("-o", "--output", metavar="FILE", type=Path, required=True)
    for command, trials in ((tune, 32), (fit, 7)):
        command.add_argument(
            "--logs", metavar="DIR", required=True, help="created if it is missing"
        )
        command.add_argument(
            "--trials", type=int, default=trials, help=f"for each workload (default: {trials})"
        )
    tune.add_argument(
        "--timeout", type=float, default=20, help="seconds a trial may run (default: 20)"
    )
    bench.add_argument("--json", metavar="FILE", type=Path, help="update this file row by row")
    bench.add_argument("--untuned", action="store_true", help="ignore all records")
    bench.add_argument("--symbolic", action="store_true", help="build with symbolic lengths")
    return parser


def _info(arguments: argparse.Namespace) -> None:
    gpu = present_gpu()
    print(f"tirsched {tirsched.__version__}, TVM {tvm.__version__}")
    print(f"GPU: {gpu} (sm_{present_arch()})" if gpu else "GPU: none")
    print(f"kernels: {', '.join(sorted(KERNELS))}")
    for folder in shipped_folders():
        problems = {record.problem for record in read_records(folder)}
        print(f"logs: {folder.name}, {len(problems)} workloads, in {folder}")
        for run in read_manifest(folder)["runs"]:
            print("  " + ", ".join(f"{key} {value}" for key, value in run.items()))
    print(f"CUDA compiler: NVRTC {cuda_version()}")


def _target(name: str | None, form: str | None) -> tvm.target.Target:
    if form and name not in (None, form):
        raise ValueError(f"--target {name} contradicts @{form}")
    return target_for(name or form or "h100")


def _plan(arguments: argparse.Namespace) -> Plan:
    workload = parse_workload(arguments.workload)
    target = _target(arguments.target, workload.form)
    return plan(workload.func(), target, lookup_in(arguments.logs))


def _show(arguments: argparse.Namespace) -> None:
    if is_model(arguments.workload):
        if arguments.stage not in (None, "trace"):
            raise ValueError("--stage must be left out with a module, or be trace")
        model = parse_model(arguments.workload)
        target = _target(arguments.target, model.form)
        if arguments.stage:
            return print(trace_script({**kernels_of(model.module, target)}, target))
        return print(tirsched.report(model.module, target, logs=arguments.logs))
    if arguments.stage == "trace":
        workload = parse_workload(arguments.workload)
        return print(
            trace_script({workload.kernel: workload}, _target(arguments.target, workload.form))
        )
    chosen = _plan(arguments)
    # With a stage, standard output holds that text alone.
    print(chosen.explain(), file=sys.stderr if arguments.stage else sys.stdout)
    if arguments.stage == "cuda":
        with chosen.target, building(1) as bar:
            source = cuda_source(chosen.build())
            bar.update()
        print(source)
    elif arguments.stage:
        print((chosen.func if arguments.stage == "tir" else chosen.scheduled).script())


def _compile(arguments: argparse.Namespace) -> None:
    chosen, output = _plan(arguments), arguments.output
    if output.suffix != ".so" or not output.parent.is_dir():
        raise ValueError(f"-o must be a .so file in a folder that exists, got {output}")
    require_host_compiler()
    with chosen.target, building(2) as bar:
        library = chosen.build()
        bar.update()
        compiled = compile_source(cuda_source(library), chosen.choices[0].branch.case.gpu.arch)
        bar.update()
    library.export_library(str(output))
    print(chosen.explain())
    print(f"wrote {output}: {', '.join(map(str, compiled.registers))} registers")
    if compiled.fault:
        print(f"warning: {compiled.fault}", file=sys.stderr)


def _calibrate(arguments: argparse.Namespace) -> None:
    before, after, constants = tirsched.calibrate(arguments.logs, trials=arguments.trials)
    print(
        f"the model's first choice is {before:.1%} slower than the best, and {after:.1%} if fitted"
    )
    print(f"{len(constants)} constants are written" if after < before else "the constants stay")


def _tune(arguments: argparse.Namespace) -> None:
    options = {name: getattr(arguments, name) for name in ("trials", "timeout", "tracker", "key")}
    best = tirsched.tune(arguments.workloads, arguments.logs, **options)
    for workload, microseconds in best.items():
        print(f"{workload}  {microseconds:.2f} us")


def _serve(arguments: argparse.Namespace) -> None:
    if not 0 < arguments.port <= 65000:
        raise ValueError(f"--port must be from 1 to 65000, got {arguments.port}")
    tracker, machine = tracker_address(arguments.tracker, arguments.key), this_machine("serving")
    serve(lambda: LocalGpu(machine), tracker, arguments.key, arguments.host, arguments.port)


def _bench(arguments: argparse.Namespace) -> None:
    workloads = [parse_workload(text) for text in arguments.workloads]
    for workload in workloads:
        workload.require_sizes()
    lookup = untuned() if arguments.untuned else lookup_in(arguments.logs)
    if arguments.json:
        read_rows(arguments.json)
    require_gpu("bench")
    require_torch("bench")
    from tirsched._measure.bench import measure

    print(present_gpu())
    for workload in workloads:
        row = measure(workload, lookup, arguments.symbolic)
        beside = ", ".join(
            f"{name} {us:.2f} us ({us / row['us']:.2f}x)" for name, us in row["peers"].items()
        )
        print(
            f"{workload.text}  {row['us']:.2f} us  {beside}  error {row['error']:.1e}", flush=True
        )
        if arguments.json:
            update_row(arguments.json, row)
