"""The names that Hugging Face's transformers has for BERT's settings and weights."""

import re

SHAPE = {
    "model.layers": "num_hidden_layers",
    "model.width": "hidden_size",
    "model.heads": "num_attention_heads",
    "model.ffn": "intermediate_size",
    "model.positions": "max_position_embeddings",
    "model.epsilon": "layer_norm_eps",
    "model.dropout": "hidden_dropout_prob",
}
"""Our settings, each with its key in `config.json`."""

FIXED = {
    "model_type": "bert",
    "hidden_act": "gelu",
    "position_embedding_type": "absolute",
    "type_vocab_size": 2,
    "tie_word_embeddings": True,
    "is_decoder": False,
}
"""The keys of `config.json` for which our model has only one value."""

_RENAMES = {
    r"^embeddings\.words": "bert.embeddings.word_embeddings",
    r"^embeddings\.segments": "bert.embeddings.token_type_embeddings",
    r"^embeddings\.positions": "bert.embeddings.position_embeddings",
    r"^embeddings\.norm": "bert.embeddings.LayerNorm",
    r"^encoder": "bert.encoder.layer",
    r"attention\.qkv": "attention.self.{}",
    r"attention\.out\.": "attention.output.dense.",
    r"attention\.norm": "attention.output.LayerNorm",
    r"feed_forward\.inner": "intermediate.dense",
    r"feed_forward\.out": "output.dense",
    r"feed_forward\.norm": "output.LayerNorm",
    r"^masked_lm\.transform": "cls.predictions.transform.dense",
    r"^masked_lm\.norm": "cls.predictions.transform.LayerNorm",
    r"^masked_lm\.output": "cls.predictions",
    r"^next_sentence\.pooler": "bert.pooler.dense",
    r"^next_sentence\.output": "cls.seq_relationship",
    r"^head\.pooler": "bert.pooler.dense",
    r"^head\.output": "classifier",
}


def hub_names(name: str) -> list[str]:
    """Name the tensors of transformers that, one under the other, make one of our weights."""
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return [name.format(part) for part in ("query", "key", "value")] if "{}" in name else [name]


def modern_name(name: str) -> str:
    """Bring up to date a name from an old checkpoint, or from one of the encoder alone."""
    name = name.replace("LayerNorm.gamma", "LayerNorm.weight")
    name = name.replace("LayerNorm.beta", "LayerNorm.bias")
    return name if name.startswith(("bert.", "cls.")) else f"bert.{name}"
