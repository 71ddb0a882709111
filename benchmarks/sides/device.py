"""For the sides that can run on a GPU."""

import torch


def wait() -> int:
    if not torch.cuda.is_initialized():
        return 0
    torch.cuda.synchronize()
    return torch.cuda.max_memory_allocated()
