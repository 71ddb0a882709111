"""Tiny models of Whisper and of wav2vec 2.0, with random weights, as transformers stores them."""

import json
from pathlib import Path

import torch
from tokenizers import pre_tokenizers

LANGUAGES = ["en", "zh", "de"]
STEPS = 100
LETTERS = ["<pad>", "<s>", "</s>", "<unk>", "|", "B", "A", "C", "'"]


def _with_random_weights(make, config):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = make(config)
        for weight in model.parameters():  # so that no bias is 0, and attention is not even
            weight.data += 0.1 * torch.randn_like(weight)
    return model


def publish_whisper(folder, is_multilingual=True, **changes):
    """It hears two seconds at once, and its pieces are bytes."""
    import transformers

    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
    roles = "translate", "transcribe", "startoflm", "startofprev", "nocaptions", "notimestamps"
    markers = [f"<|{name}|>" for name in ("startoftranscript", *LANGUAGES, *roles)]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = transformers.WhisperTokenizer(vocab=vocabulary, merges=[], pad_token=pieces[-1])
    tokenizer.add_special_tokens({"additional_special_tokens": markers})
    tokenizer.add_tokens([f"<|{step / 50:.2f}|>" for step in range(STEPS + 1)])
    given = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 256)
    for side in "encoder", "decoder":
        given |= {f"{side}_layers": 2, f"{side}_attention_heads": 1, f"{side}_ffn_dim": 24}
    given |= {"d_model": 16, "num_mel_bins": 8, "max_source_positions": STEPS}
    given |= {"vocab_size": len(tokenizer), "max_target_positions": 48}
    given |= {"decoder_start_token_id": 257, "begin_suppress_tokens": None} | changes
    config = transformers.WhisperConfig(**given)
    _with_random_weights(transformers.WhisperForConditionalGeneration, config).save_pretrained(
        folder
    )
    tokenizer.save_pretrained(folder)
    generation = {
        "is_multilingual": is_multilingual,
        "suppress_tokens": [vocabulary[x] for x in "#:"],
    }
    Path(folder, "generation_config.json").write_text(json.dumps(generation))
    return folder


def publish_wav2vec(folder, has_head=True, **changes):
    import transformers

    given = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    given |= {"intermediate_size": 48, "conv_dim": [8] * 7, "vocab_size": len(LETTERS)}
    given |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2} | changes
    make = transformers.Wav2Vec2ForCTC if has_head else transformers.Wav2Vec2ForPreTraining
    _with_random_weights(make, transformers.Wav2Vec2Config(**given)).save_pretrained(folder)
    if has_head:
        vocabulary = {letter: number for number, letter in enumerate(LETTERS)}
        Path(folder, "vocab.json").write_text(json.dumps(vocabulary))
    return folder
