import shutil

import pytest
from support import run_python

SCRIPT = """
from support import A100, H100, check_on_gpu
for target in (H100, A100):
    for text in {texts}:
        if target is H100 or not ("fp8" in text or "float8" in text):
            check_on_gpu(text, target)
"""
FAMILIES = {
    "gemv": [
        "gemv:n=33,k=1027",
        "gemv_q4:n=33,k=1056",
        "gemv_q4:n=33,k=288,m=3",
        "gemv_q4:n=9001,k=2080,m=7",
        "moe_gemv:experts=3,top_k=2,n=9,k=72",
    ],
    "gemm": ["gemm:m=1100,n=2120,k=200", "gemm:m=20,n=264,k=4104,layout=kn"],
    "prefill": [
        "attention:batch=2,q_len=200,kv_len=333,heads=80,dim=40,causal=1,mask=1,bias=1,lse=1",
        "paged_attention:batch=3,q_len=70,kv_len=150,heads=2,dim=64,packed=1,append=1",
    ],
    "decode": ["paged_attention:batch=2,q_len=3,kv_len=1000,heads=7,kv_heads=1,dim=72,lse=1"],
    "serving": [
        "paged_attention:batch=2,q_len=1,kv_len=999,heads=2,dim=48,append=1,cache_dtype=e4m3",
        "latent_attention:batch=2,q_len=1,kv_len=700,heads=128,rope_dim=24,page=16",
    ],
    "scan": [
        "ssd:batch=2,seq=333,heads=2,dim=72,z=1,lengths=1,final_states=1",
        "chunk_scan:batch=2,seq=333,heads=3,dim=40,packed=1",
        "chunk_scan:batch=2,seq=1111,heads=40,dim=64,z=1,lengths=1",
        "ssd_step:batch=2,heads=2,dim=40",
    ],
    "delta": [
        "gated_delta:batch=2,seq=133,heads=70,key_heads=7,dim=128,l2norm=1,lengths=1",
        "gated_delta:batch=1,seq=2100,heads=1,key_heads=1,dim=64,v_dim=72,final_states=1",
        "gated_delta_step:batch=2,heads=2,key_heads=1,dim=64,v_dim=40,slots=1",
        "ssd:batch=1,seq=2100,heads=2,dim=72,initial_states=1",
    ],
    "int4": ["gemm_int4:m=70,n=136,k=224,group=32", "gemm_int4:m=3,n=35,k=4096"],
    "fp8": [
        "gemm_fp8:m=70,n=264,k=400",
        "gemm_fp8:m=200,n=264,k=512",
        "grouped_gemm_fp8:groups=3,m=8,n=136,k=256",
        "gemm_int4:m=1000,n=2120,k=1152,dtype=float8_e4m3fn",
    ],
    "mixture": [
        "moe_route:tokens=5,experts=40,top_k=3,bias=1,groups=4,top_groups=2",
        "moe:tokens=1,experts=9,top_k=2,hidden=72,inner=40,bias=1",
        "moe:tokens=300,experts=3,top_k=2,hidden=160,inner=96,weights=mxfp4,interleaved=1",
    ],
    "grouped": ["grouped_gemm:groups=3,m=70,n=136,k=72", "gemm:m=33,n=35,k=37"],
}


@pytest.mark.gpu
@pytest.mark.parametrize(
    "tool, family",
    [
        *(("memcheck", name) for name in FAMILIES),
        *(("synccheck", name) for name in ("prefill", "decode", "scan", "delta")),
    ],
)
def test_sanitizer(tool, family):
    if shutil.which("compute-sanitizer") is None:
        pytest.skip("compute-sanitizer is not on PATH")
    # PyTorch's allocator would hide an overrun inside its own larger blocks.
    sanitizer = [
        "env",
        "PYTORCH_NO_CUDA_MEMORY_CACHING=1",
        "compute-sanitizer",
        f"--tool={tool}",
        "--error-exitcode=9",
        "--show-backtrace=device",
        "--print-limit=2",
    ]
    only_ours = ["--kernel-name", "kns=main_kernel", "--report-api-errors", "no"]
    output = run_python("-c", SCRIPT.format(texts=FAMILIES[family]), under=[*sanitizer, *only_ours])
    assert "ERROR SUMMARY: 0 errors" in output
