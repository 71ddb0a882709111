"""Metrics that more than one family reports."""

import math


def perplexity(loss: float) -> float:
    """Turn a mean loss in nats into a perplexity, which is infinite past what a float holds."""
    return math.exp(loss) if loss < 700 else math.inf


def bits(nats: float) -> float:
    return nats / math.log(2)
