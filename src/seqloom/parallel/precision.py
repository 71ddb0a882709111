"""What `train.precision` means on a device."""

from contextlib import AbstractContextManager

import torch

from seqloom.nn.products import Arithmetic, Precision, fastest_precision, instruction_set

_AUTOCAST_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


class TrainingPrecision:
    """Applies a value of `train.precision`, and says what it has come to.

    On a GPU with bfloat16, `auto` is autocast. On such a CPU it lowers only the factors of the
    products in an update, so the compiled kernels stay in use, and validation stays exact.
    """

    def __init__(self, name: str, device: torch.device) -> None:
        self._device = device
        self._products = Precision.FLOAT32
        if name == "auto" and device.type == "cpu":
            self._products = fastest_precision()
            name = "bfloat16 products" if self._products == Precision.BFLOAT16 else "float32"
        elif name == "auto":
            is_native = device.type == "cuda" and torch.cuda.is_bf16_supported(False)
            name = "bfloat16" if is_native else "float32"
        self.autocast_dtype = _AUTOCAST_DTYPES.get(name)
        self.meaning = f"{name} on {instruction_set() if device.type == 'cpu' else device.type}"
        self.description = f"on {device}, in {name}"

    def autocast(self) -> AbstractContextManager[object]:
        """Enter this for every forward pass."""
        enabled = self.autocast_dtype is not None
        return torch.autocast(self._device.type, self.autocast_dtype, enabled=enabled)

    def training_products(self) -> AbstractContextManager[object]:
        """Enter this for the forward and backward passes of an update."""
        return Arithmetic(self._products).in_use()
