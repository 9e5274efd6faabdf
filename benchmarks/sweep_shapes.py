"""Seeded shapes that no log holds: real models' sizes, with ragged counts between them."""

import math
import random
from collections.abc import Iterator
from typing import NamedTuple


class Sizes(NamedTuple):
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    dim: int
    vocabulary: int


# From each model's config.json.
MODELS = {
    "BERT-base": Sizes(768, 3072, 12, 12, 64, 30522),
    "GPT-2 XL": Sizes(1600, 6400, 25, 25, 64, 50257),
    "Whisper-large-v3": Sizes(1280, 5120, 20, 20, 64, 51866),
    "Llama-3.2-3B": Sizes(3072, 8192, 24, 8, 128, 128256),
    "Llama-2-13B": Sizes(5120, 13824, 40, 40, 128, 32000),
    "Llama-3-70B": Sizes(8192, 28672, 64, 8, 128, 128256),
    "Qwen2.5-0.5B": Sizes(896, 4864, 14, 2, 64, 151936),
    "Qwen2.5-7B": Sizes(3584, 18944, 28, 4, 128, 152064),
    "Phi-2": Sizes(2560, 10240, 32, 32, 80, 51200),
    "Phi-3-mini": Sizes(3072, 8192, 32, 32, 96, 32064),
    "Gemma-2-2B": Sizes(2304, 9216, 8, 4, 256, 256000),
}


class Product(NamedTuple):
    m: int
    n: int
    k: int
    batch: int = 1


class Attention(NamedTuple):
    batch: int
    q_len: int
    kv_len: int
    heads: int
    kv_heads: int
    dim: int
    causal: bool = False
    padded: bool = False  # a mask hides up to half of each sequence's keys


class _Draws(random.Random):
    def count(self, least: int, most: int) -> int:
        """Each doubling is as likely as any other."""
        return round(math.exp(self.uniform(math.log(least), math.log(most))))

    def model(self) -> Sizes:
        return self.choice([*MODELS.values()])


def products(seed: int) -> Iterator[Product]:
    draw = _Draws(f"products {seed}")
    for _ in range(36):
        hidden, inner, heads, kv_heads, dim, _ = draw.model()
        layers = ((heads + 2 * kv_heads) * dim, hidden), (inner, hidden), (hidden, inner)
        yield Product(draw.count(1, 16384), *draw.choice([*layers, (hidden, heads * dim)]))
    for _ in range(5):
        model = draw.model()
        yield Product(draw.count(1, 1024), model.vocabulary, model.hidden)
        yield Product(draw.count(16, 16384), draw.model().hidden, draw.choice([16, 64, 128, 256]))
        yield Product(draw.count(1, 16384), draw.choice([8, 16, 60, 128, 256]), draw.model().hidden)
        yield Product(draw.count(16, 1024), 64 * draw.count(1, 16), 1024 * draw.count(16, 128))
        side = 8 * draw.count(4, 64)
        yield Product(draw.count(16, 512), side, draw.choice([64, 128]), draw.count(8, 512))


def attentions(seed: int) -> Iterator[Attention]:
    draw = _Draws(f"attention {seed}")

    def prompt(most: int, **options: bool) -> Attention:
        length = draw.count(32, most)
        batch = max(draw.count(1024, 16384) // length, 1)
        return Attention(batch, length, length, *draw.model()[2:5], **options)

    for _ in range(8):
        yield prompt(8192, causal=True)
        yield prompt(2048)
        yield prompt(1024, padded=True)
        yield Attention(
            draw.count(1, 8), draw.count(2, 512), draw.count(512, 8192), *draw.model()[2:5]
        )
        yield Attention(draw.count(1, 64), 1, draw.count(128, 8192), *draw.model()[2:5])
