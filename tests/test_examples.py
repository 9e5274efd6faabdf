import pytest
from huggingface_hub import hf_hub_download
from support import ROOT, run_python

from tirsched._targets import present_gpu


@pytest.mark.parametrize(
    "name, on_gpu, without",
    [
        ("demo", "cublas", "nothing was timed"),
        ("own_dlight_call", "Right on", "Scheduled for an H100"),
        ("relax_model", "300 tokens: right on cuda", "300 tokens: right on llvm"),
        ("tune_new_shape", "dlight", "needs a GPU"),
        ("attention_prefill", "77 tokens: right on cuda", "77 tokens: right on cpu"),
        pytest.param("sparse_attention", "right on cuda", "right on cpu", marks=pytest.mark.slow),
        pytest.param("alibi", "FlexAttention", "right on cpu", marks=pytest.mark.slow),
        ("paged_decode", "3]: right on cuda", "3]: right on cpu"),
        pytest.param("low_precision", "int4 on cuda", "fp8 on cpu", marks=pytest.mark.slow),
        ("mamba2", "right on cuda", "right on cpu"),
        pytest.param("grouped_gemm", "right on cuda", "right on llvm", marks=pytest.mark.slow),
    ],
)
def test_example(name, on_gpu, without):
    assert (on_gpu if present_gpu() else without) in run_python(ROOT / "examples" / f"{name}.py")


@pytest.mark.parametrize(
    "precision",
    [
        "float16",
        pytest.param("tf32", marks=pytest.mark.gpu),
        pytest.param("float32", marks=pytest.mark.gpu),
    ],
)
def test_onnx_with_real_weights(precision):
    pytest.importorskip("onnxruntime")
    try:
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except OSError as error:
        pytest.skip(f"the model could not be downloaded: {error}")
    printed = run_python(ROOT / "examples" / "onnx_embeddings.py", "--precision", precision)
    assert f"{precision} on {'cuda' if present_gpu() else 'llvm'}" in printed
