"""ONNX Runtime on a graph of the same encoder, from strings to answers."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

from sides import brief, prepared, take_turns


class Encoder:
    def __init__(self, told: Any) -> None:
        exported = Path(told.folder, "exported")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = max(told.threads // told.workers, 1)
        graph = exported / f"{told.graph}-{told.precision}.onnx"
        self.session = onnxruntime.InferenceSession(graph, options)
        self.integers = np.int32 if told.graph == "fused" else np.int64
        self.tokenizer = Tokenizer.from_file(str(exported / "tokenizer.json"))
        self.tokenizer.enable_truncation(256)
        self.verb, self.positions = told.verb, told.positions
        self.map = ThreadPoolExecutor(told.workers).map if told.workers > 1 else map

    def __call__(self, texts: list[str]) -> list[Any]:
        """Batches are of texts of like length, and have about that many positions."""
        are_words = self.verb == "tag"
        inputs: Any = [text.split() for text in texts] if are_words else texts
        encode = self.tokenizer.encode_batch if are_words else self.tokenizer.encode_batch_fast
        if len(texts) > 1:
            encoded = encode(inputs, is_pretokenized=are_words)
        else:  # which leaves the library's threads asleep
            encoded = [self.tokenizer.encode(inputs[0], is_pretokenized=are_words)]
        order, batches = np.argsort([-len(x) for x in encoded]), []
        while len(order):
            count = max(self.positions // len(encoded[order[0]]), 1)
            batches.append(order[:count])
            order = order[count:]
        answers: list[Any] = [None] * len(texts)
        for batch, found in zip(
            batches, self.map(partial(self.run, encoded), batches), strict=True
        ):
            for item, answer in zip(batch, found, strict=True):
                answers[item] = answer
        return answers

    def run(self, encoded: list[Any], items: Any) -> Any:
        ids, mask, types = np.zeros((3, len(items), len(encoded[items[0]])), self.integers)
        for row, item in enumerate(items):
            ids[row, : len(encoded[item])], mask[row, : len(encoded[item])] = encoded[item].ids, 1
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
        (output,) = self.session.run(None, inputs)
        if self.verb == "embed":
            sums = (mask[:, None].astype(np.float32) @ output)[:, 0]
            return sums / np.linalg.norm(sums, axis=1, keepdims=True)
        labels = output.argmax(-1)
        if self.verb == "classify":
            return labels
        words = (np.array(encoded[item].word_ids[1:-1]) for item in items)
        firsts = (np.flatnonzero(np.diff(x, prepend=-1)) + 1 for x in words)
        return [row[places] for row, places in zip(labels, firsts, strict=True)]


if __name__ == "__main__":
    encoder, calls = Encoder(brief()), prepared("calls")
    take_turns(lambda: sum(len(encoder(texts)) for texts in calls))
