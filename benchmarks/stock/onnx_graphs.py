"""The graphs that ONNX Runtime is timed on, each in float32 and in int8.

`traced` is our export, after the runtime's optimiser. That does not recognise the attention of
today's transformers, so `fused` is written in the operators that it would have chosen.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from safetensors.numpy import load_file

from seqloom.api.loading import export_model

_FUSED = ("EmbedLayerNormalization", "Attention", "SkipLayerNormalization", "BiasGelu")
_INPUTS = ("input_ids", "token_type_ids", "attention_mask")


class _Graph:
    def __init__(self, folder: Path) -> None:
        self.weights = load_file(folder / "model.safetensors")
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def add(self, operator: str, *inputs: Any, more: tuple[str, ...] = (), **options: Any) -> str:
        """An input is a name or an array."""
        output = f"x{len(self.nodes)}"
        names = [x if isinstance(x, str) else f"{output}_{n}" for n, x in enumerate(inputs)]
        given = zip(inputs, names, strict=True)
        self.constants += [numpy_helper.from_array(x, name) for x, name in given if x is not name]
        options["domain"] = "com.microsoft" * (operator in _FUSED)
        self.nodes.append(helper.make_node(operator, names, [output, *more], output, **options))
        return output

    def pair(self, name: str) -> tuple[Any, Any]:
        return self.weights[f"{name}.weight"].T.copy(), self.weights[f"{name}.bias"]

    def linear(self, x: str, name: str) -> tuple[str, Any]:
        weight, bias = self.pair(name)
        return self.add("MatMul", x, weight), bias


def write_graphs(run: Path, verb: str, folder: Path) -> None:
    export_model(run, "transformers", folder)
    export_model(run, "onnx", folder / "onnx")
    traced = optimize_model(str(folder / "onnx/model.onnx"), "bert").model
    for name, model in ("traced", traced), ("fused", _fused(folder, verb)):
        onnx.save(model, exact := folder / f"{name}-float32.onnx")
        options = {"extra_options": {"DefaultTensorType": TensorProto.FLOAT}}
        quantize_dynamic(exact, folder / f"{name}-int8.onnx", ["MatMul", "Attention"], **options)


def _fused(folder: Path, verb: str) -> Any:
    config, graph = json.loads((folder / "config.json").read_text()), _Graph(folder)
    add, norm = graph.add, {"epsilon": config["layer_norm_eps"]}

    def add_branch(x: str, branch: str, name: str) -> str:
        y, bias = graph.linear(branch, f"{name}.dense")
        return add("SkipLayerNormalization", y, x, *graph.pair(f"{name}.LayerNorm"), bias, **norm)

    kinds = "word", "position", "token_type"
    tables = (graph.weights[f"bert.embeddings.{kind}_embeddings.weight"] for kind in kinds)
    operands = *_INPUTS[:2], *tables, *graph.pair("bert.embeddings.LayerNorm"), _INPUTS[2]
    x = add("EmbedLayerNormalization", *operands, more=("lengths",), **norm)
    for number in range(config["num_hidden_layers"]):
        layer = f"bert.encoder.layer.{number}"
        parts = (graph.pair(f"{layer}.attention.self.{x}") for x in ("query", "key", "value"))
        qkv = (np.concatenate(x, axis=-1) for x in zip(*parts, strict=True))
        mixed = add("Attention", x, *qkv, "lengths", num_heads=config["num_attention_heads"])
        x = add_branch(x, mixed, f"{layer}.attention.output")
        inner = add("BiasGelu", *graph.linear(x, f"{layer}.intermediate.dense"))
        x = add_branch(x, inner, f"{layer}.output")
    if verb == "classify":
        first = add("Gather", x, np.array(0), axis=1)
        x = add("Tanh", add("Add", *graph.linear(first, "bert.pooler.dense")))
    if verb != "embed":
        x = add("Add", *graph.linear(x, "classifier"))

    inputs = [helper.make_tensor_value_info(x, TensorProto.INT32, ["n", "t"]) for x in _INPUTS]
    output = helper.make_tensor_value_info(x, TensorProto.FLOAT, None)
    whole = helper.make_graph(graph.nodes, "bert", inputs, [output], graph.constants)
    versions = helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)
    return helper.make_model(whole, opset_imports=versions, ir_version=9)
