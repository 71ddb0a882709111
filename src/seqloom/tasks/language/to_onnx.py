"""The word model as an ONNX graph."""

from pathlib import Path

from torch import nn

from seqloom.nn.onnx_graph import Graph, save_streaming
from seqloom.tasks.builder import Bundle


def write(bundle: Bundle, folder: Path) -> None:
    """Export the model to ONNX, with its vocabulary."""
    model = bundle.model
    graph = Graph()
    x = graph.node("Gather", model.embedding.weight, "tokens")
    x = graph.recurrent_stack(x, model.layers)
    if isinstance(model.projection, nn.Linear):
        x = graph.linear(x, model.projection.weight)
    logits = graph.linear(x, model.output.weight, model.output.bias)
    graph.node("LogSoftmax", logits, outputs=["log_probabilities"])
    save_streaming(
        graph,
        model.layers,
        inputs={"tokens": ["batch", "time"]},
        outputs={"log_probabilities": ["batch", "time", len(model.output.weight)]},
        path=folder / "model.onnx",
    )
    bundle.assets.save(folder)
