"""Tiny causal models of each published architecture, with random weights, and chats for them."""

import json

import torch
from corpora import sentences
from tokenizers import (
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

FAMILIES = ["gpt2", "llama", "qwen2", "qwen3"]
CHATML = (
    "{% for m in messages %}{% if loop.first and m['role'] != 'system' %}"
    "<|im_start|>system\nthe old dog<|im_end|>\n{% endif %}"
    "{{ '<|im_start|>' + m['role'] + '\n' + m['content'] + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
MARKERS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_GROUPED = {"num_key_value_heads": 2, "intermediate_size": 96}
_OWN = {
    "gpt2": {},
    "llama": _GROUPED
    | {
        "tie_word_embeddings": False,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "qwen2": _GROUPED | {"tie_word_embeddings": True},
    "qwen3": _GROUPED | {"head_dim": 24, "tie_word_embeddings": True},
}


def _tokenizer(family, template, end):
    import transformers

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=family == "gpt2")
    if family != "gpt2":
        words = pre_tokenizers.Split(Regex(_WORDS % ("{1,3}" * (family == "llama"))), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, backend.pre_tokenizer])
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=MARKERS, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([f"{line}.\n\n" for line in sentences(30, 0)], trainer)
    if family == "llama":  # its tokenizer and its template both begin a text
        backend.post_processor = processors.TemplateProcessing(
            single=f"{MARKERS[0]} $A", special_tokens=[(MARKERS[0], 0)]
        )
        template = template and "{{ bos_token }}" + template
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=MARKERS[0],
        eos_token=end,
        pad_token=end,
        chat_template=template,
        model_input_names=["input_ids", "attention_mask"],
    )


def sentencepieces():
    """A tokenizer in the manner of Llama 2's."""
    backend = Tokenizer(models.BPE(byte_fallback=True))
    spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    backend.normalizer = normalizers.Sequence(spaces)
    bytes_ = [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=MARKERS + bytes_, show_progress=False
    )
    backend.train_from_iterator(sentences(30, 0), trainer)
    described = json.loads(backend.to_str())
    del described["added_tokens"][len(MARKERS) :]
    return Tokenizer.from_str(json.dumps(described))


def publish_language_model(folder, family, template=CHATML, end=MARKERS[2], dtype=None, **changes):
    import transformers

    tokenizer = _tokenizer(family, template, end)
    given = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    given |= {"vocab_size": len(tokenizer) + 4 * family.startswith("qwen")}
    given |= {"max_position_embeddings": 128, "bos_token_id": 0}
    given |= {"eos_token_id": tokenizer.eos_token_id} | _OWN[family] | changes
    config = transformers.AutoConfig.for_model(family, **given)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for weight in model.parameters():  # so that no bias is 0, and attention is not even
            weight.data += 0.1 * torch.randn_like(weight)
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def stock_language_model(folder):
    """Load a model and its tokenizer with transformers alone."""
    import transformers

    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(folder, attn_implementation="eager", dtype=torch.float32)
    return model.eval(), transformers.AutoTokenizer.from_pretrained(folder)


def records(count, seed):
    """Each answer is the first word of its prompt, twice over two lines."""
    lines = dict.fromkeys(sentences(3 * count, seed, 5))
    made = [{"prompt": x, "completion": "\n".join(2 * x.split()[:1])} for x in lines]
    return made[:count]


def write_records(path, given):
    path.write_bytes("".join(f"{json.dumps(x)}\n" for x in given).encode())
    return path
