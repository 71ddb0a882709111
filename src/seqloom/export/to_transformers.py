"""BERT, for Hugging Face's transformers."""

from pathlib import Path

from torch import Tensor

from seqloom.files import write_json
from seqloom.tasks.bert.hub import FIXED, SHAPE, their_names
from seqloom.tasks.bert.task import BertTask
from seqloom.training.weights import Weights, to_bytes, weights_of


def write(task: BertTask, folder: Path) -> None:
    tensors: Weights = {}
    for ours, tensor in weights_of(task.model).items():
        names = their_names(ours)
        tensors.update(zip(names, map(Tensor.clone, tensor.chunk(len(names))), strict=True))
    (folder / "model.safetensors").write_bytes(to_bytes(tensors))

    settings = task.settings.flat()
    shape = task.settings.model
    tokenizer = task.vocabulary.tokenizer
    config = FIXED | {theirs: settings[ours] for ours, theirs in SHAPE.items()}
    config |= {
        "architectures": ["BertForPreTraining"],
        "vocab_size": len(task.vocabulary),
        "pad_token_id": tokenizer.token_to_id("[PAD]"),
        "attention_probs_dropout_prob": shape.dropout * shape.attention_dropout,
    }
    write_json(folder / "config.json", config)

    task.vocabulary.save(folder)
    pieces = "".join(f"{piece}\n" for piece in task.vocabulary.symbols)
    (folder / "vocab.txt").write_bytes(pieces.encode())
    options = {
        "tokenizer_class": "BertTokenizer",
        "do_lower_case": getattr(tokenizer.normalizer, "lowercase", task.settings.vocab.lower_case),
        "model_max_length": shape.positions,
    }
    write_json(folder / "tokenizer_config.json", options)
