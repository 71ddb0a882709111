"""The word and acoustic LSTMs as streaming ONNX graphs, with their state as input and output.

ONNX's own LSTM has no projection, so each layer is a `Scan` over the cell.
"""

from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from seqloom.errors import optional
from seqloom.nn.lstm import LSTMLayer
from seqloom.tasks.language.words import WordTask
from seqloom.tasks.speech.acoustic.builder import AcousticTask

onnx = optional("onnx", "onnx")
_OPSET, _IR_VERSION = 17, 8


class _Graph:
    """Nodes under construction. An input is a value's name, or a tensor that becomes a constant."""

    def __init__(self, names: Iterator[int]) -> None:
        self.names, self.nodes, self.constants = names, list[Any](), list[Any]()

    def __call__(
        self, operator: str, *inputs: Any, outputs: int | list[str] = 1, **attributes: Any
    ) -> Any:
        results = self.fresh(outputs) if isinstance(outputs, int) else outputs
        names = list(map(self._named, inputs))
        self.nodes.append(onnx.helper.make_node(operator, names, results, **attributes))
        return results[0] if len(results) == 1 else results

    def fresh(self, count: int) -> list[str]:
        return [f"v{next(self.names)}" for _ in range(count)]

    def linear(self, x: str, weight: Tensor, bias: Tensor | None = None) -> str:
        product = self("MatMul", x, weight.T)
        return product if bias is None else self("Add", product, bias)

    def finished(self, inputs: dict[str, Any], outputs: dict[str, Any]) -> Any:
        def described(name: str, shape: Any) -> Any:
            kind = onnx.TensorProto.INT64 if name == "tokens" else onnx.TensorProto.FLOAT
            return onnx.helper.make_tensor_value_info(name, kind, shape)

        ends = ([described(*item) for item in values.items()] for values in (inputs, outputs))
        return onnx.helper.make_graph(self.nodes, f"g{next(self.names)}", *ends, self.constants)

    def _named(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        array = value.numpy() if isinstance(value, Tensor) else np.asarray(value)
        self.constants.append(onnx.numpy_helper.from_array(array, *self.fresh(1)))
        return self.constants[-1].name


def write(task: WordTask | AcousticTask, folder: Path) -> None:
    model: Any = task.model
    graph, layers, head = _Graph(count()), [layer.lstm for layer in model.layers], model.head
    if isinstance(task, WordTask):
        inputs: dict[str, Any] = {"tokens": ["batch", "time"]}
        x = graph("Gather", model.entry.table, "tokens")
    else:
        inputs = {"features": ["batch", "time", len(model.entry.mean)]}
        x = graph("Mul", graph("Sub", "features", model.entry.mean), model.entry.scale)
    finals = []
    for index, layer in enumerate(layers):
        gates, state = graph.linear(x, layer.incoming, layer.bias), graph("Gather", "state", index)
        over_time = {"num_scan_inputs": 1, "scan_input_axes": [1], "scan_output_axes": [1]}
        body = _cell(layer, graph.names)
        final, x = graph("Scan", state, gates, outputs=2, body=body, **over_time)
        finals.append(graph("Unsqueeze", final, [0]))
    graph("Concat", *finals, outputs=["next_state"], axis=0)
    if isinstance(getattr(head, "readout", None), nn.Linear):
        x = graph.linear(x, head.readout.weight)
    logits = graph.linear(x, head.softmax.table, head.softmax.bias)
    if isinstance(task, WordTask):
        result, notes = graph("LogSoftmax", logits, outputs=["log_probabilities"]), {}
        task.save_assets(folder)
    else:
        log_posteriors, settings = graph("LogSoftmax", logits), task.settings
        result = graph("Sub", log_posteriors, task.log_priors, outputs=["log_likelihoods"])
        notes = {"delay": str(settings.model.delay), "normalise": settings.features.normalise}

    state = [len(layers), "batch", layers[0].state_size]
    outputs = {result: ["batch", "time", len(head.softmax.bias)], "next_state": state}
    exported = onnx.helper.make_model(
        graph.finished(inputs | {"state": state}, outputs),
        producer_name="seqloom",
        opset_imports=[onnx.helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
    )
    onnx.helper.set_model_props(exported, notes)
    onnx.checker.check_model(exported)
    onnx.save(exported, folder / "model.onnx")


def _cell(layer: LSTMLayer, names: Iterator[int]) -> Any:
    graph = _Graph(names)
    state, incoming = graph.fresh(2)
    output, cell = graph("Split", state, [layer.output_size, layer.hidden_size], outputs=2, axis=1)
    gates = graph("Add", incoming, graph.linear(output, layer.recurrent))
    i, f, g, o = graph("Split", gates, outputs=4, axis=1)

    def gate(value: str, index: int, seen: str) -> str:
        if layer.peepholes is not None:
            value = graph("Add", value, graph("Mul", seen, layer.peepholes.chunk(3)[index]))
        return graph("Sigmoid", value)

    kept = graph("Mul", gate(f, 1, cell), cell)
    cell = graph("Add", kept, graph("Mul", gate(i, 0, cell), graph("Tanh", g)))
    output = graph("Mul", gate(o, 2, cell), graph("Tanh", cell))
    if layer.projection is not None:
        output = graph.linear(output, layer.projection)
    results = graph("Concat", output, cell, axis=1), graph("Identity", output)
    return graph.finished({state: None, incoming: None}, dict.fromkeys(results))
