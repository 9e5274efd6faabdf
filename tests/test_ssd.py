import pytest
import torch
from support import (
    A100,
    H100,
    Trial,
    assert_builds,
    both_devices,
    both_targets,
    check,
    check_on_cpu,
    cpu_kernel,
    kernel_on,
    planned,
)

from tirsched import tir_kernels
from tirsched._measure.checker import Checker, largest_error
from tirsched._measure.subjects import peers_for, subject_for
from tirsched._workload import parse_workload
from tirsched.schedules.scan.problem import Chunks, Fused, Rows

TERMS = ["d=full", "z=1", "dt_bias=1", "softplus=1", "initial_states=1", "final_states=1"]
EVERYTHING = ",".join(TERMS)
both_kernels = pytest.mark.parametrize("kernel", ["ssd", "chunk_scan"])


def scan(kernel, seq, options="", batch=1, heads=2, dim=16, state=64, chunk=64):
    lengths = "" if kernel == "ssd_step" else f"seq={seq},chunk={chunk},"
    return f"{kernel}:batch={batch},{lengths}heads={heads},dim={dim},state={state},{options}"


@pytest.mark.parametrize(
    "text",
    [
        *(
            scan("ssd", 70, term if "d=" in term else f"d=None,{term}", dim=8)
            for term in ["", *TERMS]
        ),
        scan("ssd", 70, f"{EVERYTHING},groups=2,xbc=1,z_row=72,dtype=bfloat16", 2, 4, 8),
        scan(
            "ssd", 40, "packed=1,final_states=1,weight_dtype=float16,state_dtype=float16", 3, dim=8
        ),
        scan("chunk_scan", 70, "z=1,state_layout=np,cb_dtype=float32,lengths=1", 2, dim=8),
        scan("chunk_scan", 50, "packed=1,xbc=1", 2, dim=8),
        scan("ssd_step", 1, "z=1,softplus=1,dt_bias=1,groups=2", 2),
    ],
)
def test_plain_algorithm(text):
    check_on_cpu(text, symbolic=True)


@pytest.mark.parametrize("options", ["lengths=1", "packed=1"])
def test_the_five_stages_make_the_whole(options):
    trial = Trial(scan("ssd", 70, f"{EVERYTHING},{options}", 2, dim=8), "cpu", None)
    tensors, checker = dict(trial.tensors), Checker(trial.subject, list(trial.tensors.values()))
    symbolic = tir_kernels.ssd_stages(**trial.workload.arguments | {"batch": None, "seq": None})
    for name, static in tir_kernels.ssd_stages(**trial.workload.arguments).items():
        for buffer in static.params:
            dtype = getattr(torch, str(buffer.dtype))
            tensors.setdefault(
                buffer.name, torch.zeros([int(e) for e in buffer.shape], dtype=dtype)
            )
        cpu_kernel(symbolic[name])(*(tensors[buffer.name] for buffer in static.params))
    for name, exact, allowed in zip(
        ("out", "final_states"), checker.exact, checker.allowed, strict=True
    ):
        assert largest_error(tensors[name], exact) <= allowed


@both_devices
@both_targets
@pytest.mark.parametrize(
    "text, config",
    [
        (scan("ssd", 330, "d=None", heads=1, dim=64, state=128), Fused(64, 3)),
        (
            scan("ssd", 130, f"{EVERYTHING},groups=2,xbc=1,z_row=160,dtype=bfloat16", dim=72),
            Fused(64, 4),
        ),
        (
            scan(
                "ssd", 70, "final_states=1,initial_states=1,state_dtype=float16", heads=1, state=256
            ),
            Fused(32, 3),
        ),
        (scan("ssd", 50, "weight_dtype=float16,z=1", 2, heads=1), Fused(16, 6)),
        (scan("ssd", 1, "final_states=1"), None),
        (scan("chunk_scan", 300, heads=3, dim=64, state=128, chunk=256), Rows(128, 64, 2, 2)),
        (
            scan("chunk_scan", 150, "z=1,d=full,state_layout=np,groups=2", 2, dim=72, chunk=128),
            Rows(64, 32, 1, 3),
        ),
        (
            scan("chunk_scan", 70, "d=None,xbc=1,cb_dtype=float32,dtype=bfloat16", state=256),
            Rows(64, 64, 2, 2),
        ),
        (scan("chunk_scan", 300, "z=1,d=full,lengths=1", dim=40, state=256, chunk=256), None),
        (scan("chunk_scan", 1), None),
        (
            scan(
                "ssd_step", 1, "d=full,z=1,z_row=96,dt_bias=1,softplus=1,groups=2,xbc=1", 2, dim=40
            ),
            None,
        ),
        (scan("ssd_step", 1, "state_dtype=float16,d=None", state=256), None),
    ],
)
def test_each_feature_on_ragged_edges(text, config, target, device):
    check(device, text, target, config)


@both_devices
@pytest.mark.parametrize(
    "text, config",
    [
        (scan("ssd", 330, "d=None", dim=64, state=128), Fused(64, 2, 1)),
        (scan("ssd", 270, f"{EVERYTHING},xbc=1,z_row=80", heads=1, dim=72), Fused(64, 4, 1)),
        (scan("ssd", 100, "dtype=bfloat16,groups=2", state=256), Fused(32, 3, 1)),
        (scan("chunk_scan", 300, "lengths=1", heads=3, state=128, chunk=256), Chunks(3, 2)),
        (
            scan("chunk_scan", 90, "z=1,state_layout=np,cb_dtype=float32", 1, 3, 72, chunk=128),
            Chunks(3, 4),
        ),
    ],
)
def test_warp_roles_on_ragged_edges(text, config, device):
    check(device, text, H100, config)


@both_devices
def test_no_tokens_leave_the_state_as_it_was(device):
    trial = Trial(scan("ssd", 1, "initial_states=1,final_states=1"), device, H100, Fused(64, 4, 1))
    for name in ("x", "dt", "B", "C"):
        trial.tensors[name] = trial[name].new_empty(1, 0, *trial[name].shape[2:])
    out, final = torch.empty_like(trial["x"]), torch.full_like(trial["initial_states"], torch.nan)
    trial.kernel(symbolic=True)(*trial.tensors.values(), out, final)
    assert torch.equal(final, trial["initial_states"])


@both_devices
def test_dt_is_held_to_its_limits(device):
    Trial(scan("ssd", 70, "softplus=1"), device, dt_limit=(0.01, 0.02)).run()


each_form = pytest.mark.parametrize(
    "kernel, chunk, target, config",
    [
        ("ssd", 64, H100, Fused(64, 2, 1)),
        ("ssd", 64, A100, None),
        ("chunk_scan", 256, H100, Chunks(1, 2)),
        ("chunk_scan", 64, H100, None),
        ("chunk_scan", 128, A100, None),
    ],
)


@both_devices
@each_form
def test_nan_in_the_padding_stays_out(kernel, chunk, target, config, device):
    lengths, options = [0, 1, 70, 200], "lengths=1,z=1" + ",final_states=1" * (kernel == "ssd")
    trial = Trial(scan(kernel, 200, options, 4, heads=1, chunk=chunk), device, target, config)
    trial.set("lengths", lengths)
    for b, length in enumerate(lengths):
        for name in {"x", "dt", "B", "C", "z"} & trial.tensors.keys():
            trial[name][b, length:] = torch.nan
        if kernel == "chunk_scan":
            trial["a"][b].view(-1)[length:] = trial["steps"][b].view(-1)[length:] = torch.nan
            trial["states"][b, -(-length // chunk) :] = torch.nan
            trial["CB"][b].view(-1, chunk)[length:] = torch.nan
            above = torch.ones(chunk, chunk, dtype=torch.bool, device=device).triu(1)
            trial["CB"].masked_fill_(above, torch.nan)
    out = trial.run(symbolic=True)[0]
    assert out.isfinite().all() and not out[2, 70:].any()


@both_devices
@each_form
def test_packed_boundaries_inside_a_chunk(kernel, chunk, target, config, device):
    options = "packed=1" + ",initial_states=1,final_states=1" * (kernel == "ssd")
    trial = Trial(scan(kernel, 50, options, 5, heads=1, chunk=chunk), device, target, config)
    trial.set("offsets", [0, 3, 3, 100, 101, 250])
    trial.run(symbolic=True)


@both_devices
@both_kernels
def test_extreme_decay_and_gate(kernel, device):
    trial = Trial(scan(kernel, 150, "z=1", chunk=128), device)
    trial["A" if kernel == "ssd" else "a"].mul_(1e7)
    trial["z"][:, ::2] = -1000
    (out,) = trial.run()
    assert out.isfinite().all() and not out[:, ::2].any()


@both_devices
def test_a_carried_state_continues_a_sequence(device):
    """256 tokens at once, against 4 x 64, and against 255 and a step."""
    whole = Trial(scan("ssd", 256, "initial_states=1,final_states=1", heads=1), device)
    checker, (out, final), prefill = (
        Checker(whole.subject, list(whole.tensors.values())),
        whole.run(),
        whole.kernel(True),
    )

    def part(first, end, state):
        x, dt, b, c = (whole[name][:, first:end].clone() for name in ("x", "dt", "B", "C"))
        results = torch.empty_like(x), torch.empty_like(state)
        prefill(x, dt, whole["A"], b, c, whole["D"], state, *results)
        return results

    state = whole["initial_states"]
    for first in range(0, 256, 64):
        piece, state = part(first, first + 64, state)
        assert torch.equal(piece, out[:, first : first + 64])
    assert torch.equal(state, final)

    state, (x, dt, b, c) = (
        part(0, 255, whole["initial_states"])[1],
        (whole[n][:, 255].clone() for n in ("x", "dt", "B", "C")),
    )
    step, last = (
        kernel_on(device, parse_workload(scan("ssd_step", 1, heads=1)).func()),
        torch.empty_like(x),
    )
    step(state, x, dt, whole["A"], b, c, whole["D"], last)
    assert largest_error(last, checker.exact[0][:, 255]) <= checker.allowed[0]
    assert largest_error(state, checker.exact[1]) <= checker.allowed[1]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"dim": 12}, "dim must be a multiple of 8"),
        ({"state": 16}, "state must be one of 64, 128, 256"),
        ({"chunk": 100}, "chunk must be one of"),
        ({"groups": 3}, r"heads must be a multiple of groups \(3\)"),
        ({"weight_dtype": "bfloat16"}, "weight_dtype must be one of float32, float16"),
        ({"dt_limit": (-1, 1)}, "dt_limit must be"),
        ({"packed": True, "lengths": True}, "lengths must be left out"),
        ({"z": True, "z_row": 8}, r"at least heads \* dim"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        tir_kernels.ssd(**{"batch": 1, "seq": 8, "heads": 4, "dim": 64} | options)


@both_targets
@both_kernels
@pytest.mark.parametrize("state", [128, 256])
def test_defaults_neither_spill_nor_serialise(state, kernel, target):
    text = scan(kernel, 4096, "dtype=bfloat16", 8, 80, 64, state, 256)
    assert_builds(planned(parse_workload(text).func(), target))


@both_targets
@pytest.mark.parametrize("state", [128, 256])
def test_nor_does_a_packed_chunk_scan_with_every_term(state, target):
    text = scan("chunk_scan", 4096, "packed=1,z=1,d=full", 4, 80, 64, state, 256)
    assert_builds(planned(parse_workload(text).func(True), target))


@pytest.mark.gpu
@both_kernels
def test_half_a_million_tokens(kernel):
    """The last chunks, whose offsets pass 2^31, against a run of those chunks alone."""
    chunks, kept = 1954, 4
    short = Trial(scan(kernel, 256 * kept, "", 1, 80, 64, 64, 256), "cuda")
    (expected,), tensors = short.run(symbolic=True), []
    for name, tensor in short.tensors.items():
        if tensor.ndim > 1:
            axis = 2 if name in ("a", "steps") else 1
            shape = list(tensor.shape)
            shape[axis] = shape[axis] // kept * (chunks - kept)
            tensor = torch.cat([tensor.new_zeros(shape), tensor], axis)
        tensors.append(tensor)
    out = torch.full((1, 256 * chunks, 80, 64), torch.nan, dtype=torch.half, device="cuda")
    short.kernel(symbolic=True)(*tensors, out)
    assert torch.equal(out[:, -256 * kept :], expected) and not out[:, : -256 * kept].any()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "kernel, options", [("ssd", EVERYTHING), ("chunk_scan", "z=1,cb_dtype=float32")]
)
def test_against_mamba_ssm(kernel, options, monkeypatch):
    monkeypatch.setenv("MAMBA_DETERMINISTIC", "1")  # spares a minute of autotuning
    pytest.importorskip("mamba_ssm.ops.triton.ssd_combined")
    workload = parse_workload(scan(kernel, 700, f"{options},groups=2", 2, 8, 64, 128, 256))
    subject = subject_for(workload)
    checker = Checker(subject)
    ours, theirs = (
        checker.outputs(),
        peers_for(workload, subject)["mamba-ssm"].call(*checker.inputs),
    )
    kernel_on("cuda", workload.func())(*checker.inputs, *ours)
    for own, other, allowed in zip(
        ours, theirs if kernel == "ssd" else [theirs], checker.allowed, strict=True
    ):
        assert largest_error(own.double(), other.double()) <= 2 * allowed  # each errs on its own
