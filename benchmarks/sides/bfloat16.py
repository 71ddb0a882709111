"""For the peers that run on PyTorch."""

from contextlib import AbstractContextManager

import torch

from sides import brief


def lowered() -> AbstractContextManager[object]:
    """Turn on bfloat16, if the brief names one of PyTorch's two ways to it."""
    way = getattr(brief(), "bfloat16", None)
    if way == "oneDNN":
        torch.backends.mkldnn.fp32_precision = "bf16"
    return torch.autocast("cpu", torch.bfloat16, enabled=way == "autocast")
