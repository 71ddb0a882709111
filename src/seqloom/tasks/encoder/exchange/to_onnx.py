"""Exporting an encoder to ONNX, as a trace of its export to transformers."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from seqloom.errors import import_extra
from seqloom.files import read_json_object
from seqloom.pretrained.stock import library
from seqloom.tasks.builder import Bundle
from seqloom.tasks.encoder.exchange import to_transformers
from seqloom.tasks.encoder.labels.examples import LabelAssets


class _FirstOutput(nn.Module):
    def __init__(self, stock: Any, names: list[str]) -> None:
        super().__init__()
        self.stock = stock
        self._names = names

    def forward(self, inputs: list[Tensor]) -> Tensor:
        return self.stock(**dict(zip(self._names, inputs, strict=True)))[0]


@contextmanager
def _quietly() -> Iterator[None]:
    """The libraries would draw a bar, and list unused weights and the packages that they lack."""
    bars = library().logging
    with ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        for logger in map(logging.getLogger, ("transformers", "torch.onnx")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        if bars.is_progress_bar_enabled():
            stack.callback(bars.enable_progress_bar)
            bars.disable_progress_bar()
        yield


def write(bundle: Bundle, folder: Path) -> None:
    """Write what an export to transformers has, with `model.onnx` in place of its weights."""
    import_extra("onnxscript", "onnx")
    to_transformers.write(bundle, folder)
    has_head = isinstance(bundle.assets, LabelAssets)
    (architecture,) = read_json_object(folder / "config.json")["architectures"]
    names = read_json_object(folder / "tokenizer_config.json")["model_input_names"]
    kind = getattr(library(), architecture if has_head else "AutoModel")
    with _quietly():
        stock = kind.from_pretrained(folder, attn_implementation="eager")
        program: Any = torch.onnx.export(
            _FirstOutput(stock, names).eval(),
            ([torch.zeros(2, 3, dtype=torch.int64) for _ in names],),
            input_names=names,
            output_names=["logits" if has_head else "last_hidden_state"],
            dynamic_shapes=([{0: "batch", 1: "sequence"}] * len(names),),
            verbose=False,
        )
    # The tracer notes where each operation is in the source, with this machine's paths.
    import_extra("onnx_ir.passes.common", "onnx").ClearMetadataAndDocStringPass()(program.model)
    program.save(folder / "model.onnx")
    del stock, program  # they have the file of weights open
    (folder / "model.safetensors").unlink()
