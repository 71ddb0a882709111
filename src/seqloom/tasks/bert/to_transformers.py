"""BERT, for Hugging Face's transformers."""

from pathlib import Path

from seqloom.files import write_json
from seqloom.runs.weights import Weights, to_bytes, weights_of
from seqloom.tasks.bert.hub_format import FIXED, SHAPE, hub_names
from seqloom.tasks.builder import Bundle


def write(bundle: Bundle, folder: Path) -> None:
    tensors: Weights = {}
    for name, weight in weights_of(bundle.model).items():
        parts = hub_names(name)
        tensors.update(zip(parts, weight.chunk(len(parts)), strict=True))
    (folder / "model.safetensors").write_bytes(to_bytes(tensors))

    settings = bundle.settings
    tokenizer = bundle.assets.tokenizer
    flat = settings.flat()
    config = FIXED | {hub_key: flat[key] for key, hub_key in SHAPE.items()}
    config |= {
        "architectures": ["BertForPreTraining"],
        "vocab_size": len(tokenizer),
        "pad_token_id": tokenizer.backend.token_to_id("[PAD]"),
        "attention_probs_dropout_prob": settings.model.attention_dropout_rate,
    }
    write_json(folder / "config.json", config)

    tokenizer.save(folder)
    pieces = "".join(f"{piece}\n" for piece in tokenizer.symbols)
    (folder / "vocab.txt").write_bytes(pieces.encode())
    lower_case = getattr(tokenizer.backend.normalizer, "lowercase", settings.vocab.lower_case)
    options = {
        "tokenizer_class": "BertTokenizer",
        "do_lower_case": lower_case,
        "model_max_length": settings.model.positions,
    }
    write_json(folder / "tokenizer_config.json", options)
