"""Writing ONNX graphs, and LSTMs in them. A streaming one has its state as an input and an output.

ONNX's own LSTM has no projection, so each layer is a `Scan` over the cell.
"""

from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from seqloom.errors import import_extra
from seqloom.nn.lstm import LSTMLayer

onnx = import_extra("onnx", "onnx")

Shapes = Mapping[str, list[int | str] | None]
"""Values by name, each with its shape if that is known."""

_OPSET = 17
_IR_VERSION = 8


class Graph:
    """Nodes under construction. An input is a value's name, or a tensor that becomes a constant."""

    def __init__(self, numbers: Iterator[int] | None = None) -> None:
        self._numbers = numbers or count()  # an inner graph shares them, to keep names apart
        self._nodes: list[Any] = []
        self._constants: list[Any] = []

    def node(
        self, operator: str, *inputs: Any, outputs: int | list[str] = 1, **attributes: Any
    ) -> Any:
        """Add a node, and return the name of its output, or a list of names if it has several."""
        results = self._new_names(outputs) if isinstance(outputs, int) else outputs
        names = [self._name_of(value) for value in inputs]
        self._nodes.append(onnx.helper.make_node(operator, names, results, **attributes))
        return results[0] if len(results) == 1 else results

    def linear(self, x: str, weight: Tensor, bias: Tensor | None = None) -> str:
        product = self.node("MatMul", x, weight.T)
        return product if bias is None else self.node("Add", product, bias)

    def lstm(self, x: str, layer: LSTMLayer, state: str) -> list[str]:
        """Run (batch, time, features) through a layer. Return the final state and the outputs."""
        return self.node(
            "Scan",
            state,
            self.linear(x, layer.incoming, layer.bias),
            outputs=2,
            body=Graph(self._numbers)._cell(layer),
            num_scan_inputs=1,
            scan_input_axes=[1],
            scan_output_axes=[1],
            scan_input_directions=[int(layer.reverse)],
            scan_output_directions=[int(layer.reverse)],
        )

    def recurrent_stack(self, x: str, layers: Any) -> str:
        """Run (batch, time, features) through a `RecurrentStack`, from `state` to `next_state`."""
        final_states = []
        for index, layer in enumerate(layers):
            final, x = self.lstm(x, layer.lstm, self.node("Gather", "state", index))
            final_states.append(self.node("Unsqueeze", final, [0]))
        self.node("Concat", *final_states, outputs=["next_state"], axis=0)
        return x

    def finish(self, inputs: Shapes, outputs: Shapes) -> Any:
        """Return ONNX's own graph. A value named `tokens` holds integers, and any other floats."""

        def describe(values: Shapes) -> list[Any]:
            descriptions = []
            for name, shape in values.items():
                kind = onnx.TensorProto.INT64 if name == "tokens" else onnx.TensorProto.FLOAT
                descriptions.append(onnx.helper.make_tensor_value_info(name, kind, shape))
            return descriptions

        name = f"g{next(self._numbers)}"
        return onnx.helper.make_graph(
            self._nodes, name, describe(inputs), describe(outputs), self._constants
        )

    def _cell(self, layer: LSTMLayer) -> Any:
        """Make this graph one time step, from the state and the input's product."""
        node = self.node
        state, incoming = self._new_names(2)
        output, cell = node(
            "Split", state, [layer.output_size, layer.hidden_size], outputs=2, axis=1
        )
        gates = node("Add", incoming, self.linear(output, layer.recurrent))
        i, f, g, o = node("Split", gates, outputs=4, axis=1)

        def gate(value: str, peephole: int, cell: str) -> str:
            if layer.peepholes is not None:
                value = node("Add", value, node("Mul", cell, layer.peepholes.chunk(3)[peephole]))
            return node("Sigmoid", value)

        remembered = node("Mul", gate(f, 1, cell), cell)
        cell = node("Add", remembered, node("Mul", gate(i, 0, cell), node("Tanh", g)))
        output = node("Mul", gate(o, 2, cell), node("Tanh", cell))
        if layer.projection is not None:
            output = self.linear(output, layer.projection)
        results = [node("Concat", output, cell, axis=1), node("Identity", output)]
        return self.finish(dict.fromkeys([state, incoming]), dict.fromkeys(results))

    def _new_names(self, number: int) -> list[str]:
        return [f"v{next(self._numbers)}" for _ in range(number)]

    def _name_of(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        array = value.numpy() if isinstance(value, Tensor) else np.asarray(value)
        (name,) = self._new_names(1)
        self._constants.append(onnx.numpy_helper.from_array(array, name))
        return name


def save_streaming(
    graph: Graph,
    layers: Any,
    inputs: Shapes,
    outputs: Shapes,
    path: Path,
    notes: dict[str, str] | None = None,
) -> None:
    """Save a graph that runs those layers. Their state joins its inputs and outputs."""
    state: list[int | str] = [len(layers), "batch", layers[0].lstm.state_size]
    save(graph, {**inputs, "state": state}, {**outputs, "next_state": state}, path, notes)


def save(
    graph: Graph, inputs: Shapes, outputs: Shapes, path: Path, notes: dict[str, str] | None = None
) -> None:
    """Check a graph, and write it with the notes as its metadata."""
    model = onnx.helper.make_model(
        graph.finish(inputs, outputs),
        producer_name="seqloom",
        opset_imports=[onnx.helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
    )
    onnx.helper.set_model_props(model, notes or {})
    onnx.checker.check_model(model)
    onnx.save(model, path)
