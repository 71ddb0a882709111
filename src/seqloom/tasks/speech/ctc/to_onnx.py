"""The CTC model as an ONNX graph, with a script that makes its features and reads its symbols."""

from importlib import resources
from pathlib import Path
from typing import Any

from torch import nn

from seqloom.errors import InputError
from seqloom.files import write_json
from seqloom.nn.onnx_graph import Graph, save
from seqloom.tasks.builder import Bundle
from seqloom.tasks.speech.ctc.convolutional import Convolution, Front
from seqloom.tasks.speech.recognition.filterbanks import CEILING, FLOOR, SUSTAINED_FRAMES


def write(bundle: Bundle, folder: Path) -> None:
    if bundle.assets.config:
        raise InputError("a model of wav2vec 2.0 is exported with --to transformers")
    model = bundle.model
    graph = Graph()
    centred = graph.node("Sub", "features", model.normaliser.mean)
    x = graph.node("Mul", centred, model.normaliser.scale)
    encode = _lstms if bundle.settings.model.encoder == "lstm" else _convolutions
    x = encode(graph, x, model)
    graph.node("LogSoftmax", _linear(graph, x, model.output), outputs=["log_posteriors"])
    save(
        graph,
        inputs={"features": ["batch", "time", len(model.normaliser.mean)]},
        outputs={"log_posteriors": ["batch", "time", len(model.output.weight)]},
        path=folder / "model.onnx",
    )
    _write_script(bundle, folder)


def _write_script(bundle: Bundle, folder: Path) -> None:
    """Copy the script, and write down what it must know of this model."""
    assets = bundle.assets
    features = bundle.settings.features
    script = resources.files(__package__).joinpath("onnx_script.py")
    (folder / "transcribe.py").write_bytes(script.read_bytes())
    rules = {
        "sample_rate": assets.statistics.sample_rate,
        "bins": features.bins,
        "stack": bundle.settings.model.stack,
        "level": features.level,
        "blank": assets.blank_id,
        "symbols": assets.spellings,
    }
    if features.level == "sustained":
        rules |= {"sustained_frames": SUSTAINED_FRAMES, "floor": FLOOR, "ceiling": CEILING}
    write_json(folder / "transcribe.json", rules)
    if assets.language_model:
        assets.language_model.save(folder)


def _lstms(graph: Graph, x: str, model: Any) -> str:
    batch = graph.node("Shape", x, end=1)
    shape = graph.node("Concat", batch, [model.layers[0].lstm.state_size], axis=0)
    zeros = graph.node("ConstantOfShape", shape)
    for layer in model.layers:
        outputs = [graph.lstm(x, lstm, zeros)[1] for lstm in (layer.lstm, layer.reverse) if lstm]
        x = graph.node("Concat", *outputs, axis=2)
    return x


def _convolutions(graph: Graph, x: str, model: Any) -> str:
    """Every value between the blocks is (batch, time, width)."""
    x = _front(graph, x, model.front)
    for layer in model.layers:
        block = layer.convolution
        y = _convolution(graph, _norm(graph, x, block.norm), block)
        x = graph.node("Add", x, _linear(graph, y, block.out))
        block = layer.feed_forward
        y = graph.node("Relu", _linear(graph, _norm(graph, x, block.norm), block.inner))
        x = graph.node("Add", x, _linear(graph, y, block.out))
    return _norm(graph, x, model.norm)


def _front(graph: Graph, x: str, front: Front) -> str:
    node = graph.node
    first, second = front.first, front.second
    filters = first.weight.view(first.out_features, 1, -1, front.BINS)  # (out, in, frames, bins)
    stack = filters.shape[2] // front.STEPS
    below, above = front.padding
    x = node("Pad", x, [0, 1, 0, 0, 1, 0], mode="edge")
    x = node("Reshape", node("Unsqueeze", x, [1]), [0, 1, -1, front.bins])
    x = node("Conv", x, filters, first.bias, strides=[stack, 2], pads=[0, below, 0, above])
    filters = second.weight.view(second.out_features, 1, -1, first.out_features).permute(0, 3, 1, 2)
    x = node("Conv", node("Relu", x), filters, second.bias, strides=[1, 2])
    x = node("Transpose", node("Relu", x), perm=[0, 2, 3, 1])  # (batch, time, bands, channels)
    return _linear(graph, node("Reshape", x, [0, 0, -1]), front.projection)


def _convolution(graph: Graph, x: str, block: Convolution) -> str:
    node = graph.node
    values, gates = node("Split", _linear(graph, x, block.gated), outputs=2, axis=2)
    y = node("Transpose", node("Mul", values, node("Sigmoid", gates)), perm=[0, 2, 1])
    filters = block.filters.permute(2, 1, 0)  # (width, 1, taps)
    y = node("Conv", y, filters, group=len(filters), auto_pad="SAME_UPPER")
    y = _norm(graph, node("Transpose", y, perm=[0, 2, 1]), block.inner_norm)
    return node("Mul", y, node("Sigmoid", y))


def _linear(graph: Graph, x: str, layer: nn.Linear) -> str:
    return graph.linear(x, layer.weight, layer.bias)


def _norm(graph: Graph, x: str, norm: Any) -> str:
    return graph.node("LayerNormalization", x, norm.weight, norm.bias, epsilon=norm.eps)
