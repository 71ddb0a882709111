"""The stacked LSTM in MXNet: a static graph for each bucket, over shared weights."""

import mxnet as mx
import numpy as np

from sides import brief, prepared, take_turns

SETTINGS, CORPUS = prepared("settings"), prepared("batches")
WORDS, WIDTH, RATE = len(CORPUS["symbols"]), SETTINGS["model.width"], SETTINGS["model.dropout"]
ROWS, PADDING, END = SETTINGS["batch.size"], -1, 1


def layers(fused: bool) -> mx.rnn.SequentialRNNCell:
    stack, count = mx.rnn.SequentialRNNCell(), SETTINGS["model.layers"]
    if fused:
        stack.add(mx.rnn.FusedRNNCell(WIDTH, count, dropout=RATE))
    for index in range(0 if fused else count):
        stack.add(mx.rnn.LSTMCell(WIDTH, f"lstm{index}_"))
        stack.add(mx.rnn.DropoutCell(RATE * (index < count - 1), f"drop{index}_"))
    return stack


def graph(stack: mx.rnn.SequentialRNNCell, length: int) -> tuple[mx.sym.Symbol, list, list]:
    size = SETTINGS["model.embedding"]
    x = mx.sym.Embedding(mx.sym.var("words"), input_dim=WORDS, output_dim=size, name="embed")
    y, _ = stack.unroll(length, x, layout="TNC", merge_outputs=True)
    y = mx.sym.Dropout(y, p=RATE).reshape((-1, WIDTH))
    logits = mx.sym.FullyConnected(y, num_hidden=WORDS, name="output")
    labels = mx.sym.var("next").reshape((-1,))
    loss = mx.sym.SoftmaxOutput(logits, labels, use_ignore=True, ignore_label=PADDING)
    return loss, ["words"], ["next"]


def padded(examples: list[dict]) -> mx.io.DataBatch:
    longest = max(len(example["target"]) for example in examples)
    key = min((k for k in SETTINGS["batch.buckets"] if k >= longest), default=longest)
    words, following = np.zeros((key, ROWS)), np.full((key, ROWS), PADDING)
    for row, example in enumerate(examples):
        ids = example["target"]
        words[: len(ids), row], following[: len(ids), row] = [END, *ids[:-1]], ids
    shapes = ([mx.io.DataDesc(name, words.shape, layout="TN")] for name in ("words", "next"))
    arrays = [mx.nd.array(words)], [mx.nd.array(following)]
    return mx.io.DataBatch(*arrays, 0, None, key, *shapes)


if __name__ == "__main__":
    stack, batches = layers(brief().fused), [padded(batch) for batch in CORPUS["batches"]]
    widest = max(batches, key=lambda batch: batch.bucket_key)
    module = mx.mod.BucketingModule(lambda length: graph(stack, length), widest.bucket_key)
    module.bind(widest.provide_data, widest.provide_label)
    module.init_params(mx.init.Uniform(SETTINGS["model.init_scale"]))
    module.init_optimizer(optimizer_params={"learning_rate": SETTINGS["optimizer.lr"]})
    for batch in {batch.bucket_key: batch for batch in batches}.values():
        module.forward_backward(batch)  # no graph is built while the clock runs
    remaining = zip(batches, CORPUS["batches"], strict=True)

    def update() -> int:
        batch, examples = next(remaining)
        module.forward_backward(batch)
        gradients = [own[0] for own in module._curr_module._exec_group.grad_arrays]
        mx.gluon.utils.clip_global_norm(gradients, SETTINGS["train.clip_norm"] * ROWS)
        module.update()
        return sum(len(example["target"]) for example in examples)

    take_turns(update, mx.nd.waitall)
