"""Tiny models of each published architecture, with random weights and a fitting tokenizer."""

import json

import torch
from corpora import WORDS, sentences, tiny
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

ARCHITECTURES = ["bert", "distilbert", "roberta", "xlm-roberta", "mpnet", "modernbert"]
HEADS = {
    "embed": "AutoModel",
    "classify": "AutoModelForSequenceClassification",
    "tag": "AutoModelForTokenClassification",
}
LABELS = {
    "embed": ["a", "b"],
    "classify": ["short", "long"],
    "tag": ["O", "B-ANIMAL", "B-PLACE", "I-PLACE"],
}

_BERT = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_FAIRSEQ = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
_LETTERS = "abcdefghijklmnopqrstuvwxyz."
_SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_OWN = {
    "distilbert": {"hidden_dim": 48},
    "roberta": {"type_vocab_size": 1},
    "xlm-roberta": {"type_vocab_size": 1},
    "modernbert": {
        "local_attention": 4,
        "global_attn_every_n_layers": 2,
        "classifier_pooling": "mean",
        **dict.fromkeys(["bos_token_id", "cls_token_id"], 2),
        **dict.fromkeys(["eos_token_id", "sep_token_id"], 3),
    },
}


def _byte_pairs(markers):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=290, special_tokens=markers, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(sentences(30, 0), trainer)
    return backend


def _tokenizer(architecture):
    import transformers
    from tokenizers.processors import BertProcessing

    def numbered(markers):
        pieces = [*markers, *WORDS[:5], *_LETTERS, *(f"##{x}" for x in _LETTERS)]
        return {piece: number for number, piece in enumerate(pieces)}

    if architecture == "roberta":
        learned = json.loads(_byte_pairs(_FAIRSEQ).to_str())["model"]
        merges = list(map(tuple, learned["merges"]))
        return transformers.RobertaTokenizer(vocab=learned["vocab"], merges=merges)
    if architecture == "xlm-roberta":
        pieces = [*_FAIRSEQ, "▁", *(f"▁{x}" for x in WORDS[:5]), *_LETTERS]
        return transformers.XLMRobertaTokenizer(vocab=[(piece, -1.0) for piece in pieces])
    if architecture == "mpnet":
        return transformers.MPNetTokenizer(vocab=numbered([*_FAIRSEQ, *_BERT]))
    if architecture == "modernbert":
        backend = _byte_pairs(_BERT)
        backend.post_processor = BertProcessing(("[SEP]", 3), ("[CLS]", 2))
        roles = ["pad_token", "unk_token", "cls_token", "sep_token", "mask_token"]
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend,
            model_input_names=["input_ids", "attention_mask"],
            **dict(zip(roles, _BERT, strict=True)),
        )
    kind = "BertTokenizer" if architecture == "bert" else "DistilBertTokenizer"
    return getattr(transformers, kind)(vocab=numbered(_BERT))


def publish(folder, architecture, task="embed", labels=None, **changes):
    """Store a model with that task's head, as transformers does."""
    import transformers

    tokenizer = _tokenizer(architecture)
    given = _SHAPE | {"intermediate_size": 48, "max_position_embeddings": 66}
    given |= {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    given |= {"id2label": dict(enumerate(labels or LABELS[task]))} | _OWN.get(architecture, {})
    config = transformers.AutoConfig.for_model(architecture, **given | changes)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = getattr(transformers, HEADS[task]).from_config(config)
        for weight in model.parameters():  # so that no bias is 0, and attention is not even
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def stock(folder, task):
    """Load a model and its tokenizer with transformers alone."""
    import transformers

    model = getattr(transformers, HEADS[task]).from_pretrained(folder, attn_implementation="eager")
    return model.eval(), transformers.AutoTokenizer.from_pretrained(folder)


def tuning(task, data, start, changes=None):
    """Overrides for a quick run from that start."""
    own = tiny(task, data, {"train.init_from": str(start), "data.max_length": 40} | (changes or {}))
    return {
        key: value
        for key, value in own.items()
        if key in (changes or {}) or not key.startswith(("model.", "vocab."))
    }
