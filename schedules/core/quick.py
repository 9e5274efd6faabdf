"""Device functions for values that are about to be rounded to 16 bits."""

NAMES = ("__fdividef", "divide_full_range", "quick_erfc", "quick_tanh")

# Good to two units in float32's last place for any divisor.
FULL_RANGE = """__device__ __forceinline__ float divide_full_range(float a, float b) {
  float quotient;
  asm("div.full.ftz.f32 %0, %1, %2;" : "=f"(quotient) : "f"(a), "f"(b));
  return quotient;
}
"""

# The formula loses digits near 0, where tanh(x) is x. Its relative error is under 3e-5.
TANH = """__device__ __forceinline__ float quick_tanh(float x) {
  float formula = 1.0f - __fdividef(2.0f, 1.0f + exp2f(x * 2.88539008f));
  return fabsf(x) < 0.008f ? x : formula;
}
"""

# A minimax fit of log2(erfc(t)) / t, the highest power first. Up to t = 3 it gives erfc to a
# relative 4e-6, and beyond that to an absolute 1e-10.
ERFC_TERMS = (
    -1.72185001e-5,
    4.50404824e-4,
    -5.0658848e-3,
    3.35743941e-2,
    -0.152077006,
    -0.917246885,
    -1.62803839,
)
ERFC = f"""__device__ __forceinline__ float quick_erfc(float x) {{
  float t = fabsf(x), power = {ERFC_TERMS[0]}f;
  {" ".join(f"power = power * t + {term}f;" for term in ERFC_TERMS[1:])}
  float tail = exp2f(power * t);
  return x < 0.0f ? 2.0f - tail : tail;
}}
"""
