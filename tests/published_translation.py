"""Tiny random translation models, as transformers stores them."""

import io
import json

import sentencepiece
import torch
from corpora import sentences

KINDS = ["t5", "flan-t5", "marian", "m2m100", "nllb"]
LANGUAGES = {"data.source": "en", "data.target": "de"}

_PREFIX = "translate English to German: "
_BART = {
    "d_model": 32,
    "encoder_layers": 2,
    "decoder_layers": 1,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
    "scale_embedding": True,
}
_T5 = {"d_model": 32, "num_layers": 2, "num_decoder_layers": 2, "num_heads": 2, "d_ff": 48}
_BUCKETS = {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}


def _pieces(path, lines, kind):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        model_type=kind,
        vocab_size=110,
        hard_vocab_limit=False,
        character_coverage=1.0,
        minloglevel=2,
    )
    path.write_bytes(model.getvalue())
    loaded = sentencepiece.SentencePieceProcessor(str(path))
    return {loaded.id_to_piece(x): loaded.get_score(x) for x in range(3, len(loaded))}


def _numbered(*symbols):
    return {symbol: index for index, symbol in enumerate(dict.fromkeys(symbols))}


def publish_translator(folder, kind):
    import transformers as hf

    folder.mkdir(parents=True)
    sources = [*sentences(60, 0), _PREFIX, "0123456789."]
    targets = [line[::-1] for line in sources]
    spm, vocab = folder / "learned.spm", folder / "vocab.json"
    pieces = _pieces(spm, sources + targets, "bpe" if kind in ("m2m100", "nllb") else "unigram")
    if kind.endswith("t5"):
        specials = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0)]
        tokenizer = hf.T5Tokenizer([*specials, *pieces.items()], extra_ids=3)
        newer = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "d_kv": 8}
        shape = _T5 | _BUCKETS | (newer if kind == "flan-t5" else {"d_kv": 16})
        config = hf.T5Config(vocab_size=len(tokenizer) + 2, decoder_start_token_id=0, **shape)
    elif kind == "marian":
        own = _pieces(folder / "targets.spm", targets, "unigram")
        vocab.write_text(json.dumps(ids := _numbered("</s>", "<unk>", *pieces, *own, "<pad>")))
        files = map(str, (spm, folder / "targets.spm", vocab))
        tokenizer = hf.MarianTokenizer(*files, source_lang="en", target_lang="de")
        last = dict.fromkeys(["pad_token_id", "decoder_start_token_id"], len(ids) - 1)
        options = {"eos_token_id": 0, "activation_function": "swish"} | last | _BART
        config = hf.MarianConfig(vocab_size=len(ids), decoder_vocab_size=len(ids), **options)
    else:
        ids = _numbered("<s>", "<pad>", "</s>", "<unk>", *pieces)
        if kind == "m2m100":
            vocab.write_text(json.dumps(ids))
            tokenizer = hf.M2M100Tokenizer(str(vocab), str(spm))
        else:
            cuts = ((x[:n], x[n:]) for x in pieces for n in range(1, len(x)))
            tokenizer = hf.NllbTokenizer(ids, [cut for cut in cuts if ids.keys() >= set(cut)])
        config = hf.M2M100Config(vocab_size=len(ids) + 210, **_BART)
    torch.manual_seed(0)
    model = hf.AutoModelForSeq2SeqLM.from_config(config)
    if kind == "flan-t5":
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    for name, weight in model.named_parameters():
        if "embed_positions" not in name:
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def stock_scores(folder, kind, pairs):
    """Return each target's log-probability in transformers. That of a language's token is given."""
    import transformers as hf

    codes = {"m2m100": ("en", "de"), "nllb": ("eng_Latn", "deu_Latn")}.get(kind, ())
    languages = dict(zip(("src_lang", "tgt_lang"), codes, strict=False))
    tokenizer = hf.AutoTokenizer.from_pretrained(folder, **languages)
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(folder).eval()
    scores = []
    for source, target in pairs:
        text = _PREFIX * kind.endswith("t5") + source
        batch = tokenizer(text, text_target=target, return_tensors="pt")
        with torch.no_grad():
            chosen = model(**batch).logits[0].log_softmax(1).gather(1, batch["labels"].T)
        scores.append(float(chosen[bool(codes) :].sum()))
    return scores
