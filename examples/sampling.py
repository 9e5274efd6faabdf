"""Chooses each sequence's next token, on the device that holds the logits."""

import math

import torch


class Sampler:
    """Temperature, then top-k, then top-p, in transformers' order. Temperature 0 is greedy."""

    def __init__(self, temperature: float = 0, top_k: int | None = None, top_p: float = 1) -> None:
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature must be finite and at least 0, got {temperature}")
        if top_k is not None and top_k < 1:
            raise ValueError(f"top_k must be at least 1, got {top_k}")
        if not 0 < top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {top_p}")
        self.temperature, self.top_k, self.top_p = temperature, top_k, top_p

    def probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        """Of each token, unnormalised. One that ties with the last token kept is kept too."""
        # With the maximum taken first and in float64, no temperature is small enough to overflow.
        scores = (logits - logits.amax(-1, keepdim=True)).double() / self.temperature
        if self.top_k and self.top_k < scores.shape[-1]:
            scores[scores < scores.topk(self.top_k).values[..., -1:]] = -math.inf
        weights = scores.softmax(-1)
        if self.top_p == 1:
            return weights
        falling = weights.sort(descending=True).values
        last = (falling.cumsum(-1)[..., :-1] < self.top_p).sum(-1, keepdim=True)
        return weights * (weights >= falling.gather(-1, last))

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        """From (batch, vocabulary) to (batch,). `torch.manual_seed` repeats the draws."""
        if self.temperature == 0:
            return logits.argmax(-1)
        return self.probabilities(logits).multinomial(1)[:, 0]


GREEDY = Sampler()
