"""The acoustic model as a streaming ONNX graph, from features to log-likelihoods."""

from pathlib import Path

from seqloom.nn.onnx_graph import Graph, save_streaming
from seqloom.tasks.builder import Bundle


def write(bundle: Bundle, folder: Path) -> None:
    model = bundle.model
    settings = bundle.settings
    graph = Graph()
    centred = graph.node("Sub", "features", model.normaliser.mean)
    x = graph.node("Mul", centred, model.normaliser.scale)
    x = graph.recurrent_stack(x, model.layers)
    logits = graph.linear(x, model.output.weight, model.output.bias)
    log_posteriors = graph.node("LogSoftmax", logits)
    graph.node("Sub", log_posteriors, bundle.assets.log_priors, outputs=["log_likelihoods"])
    save_streaming(
        graph,
        model.layers,
        inputs={"features": ["batch", "time", len(model.normaliser.mean)]},
        outputs={"log_likelihoods": ["batch", "time", len(model.output.weight)]},
        path=folder / "model.onnx",
        notes={"delay": str(settings.model.delay), "normalise": settings.features.normalise},
    )
