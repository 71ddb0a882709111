"""CTranslate2 on our export of the same model, from raw text to raw text."""

from pathlib import Path

from ctranslate2 import Translator
from sentencepiece import SentencePieceProcessor

from sides import brief, take_turns


def translate(
    translator: Translator, pieces: SentencePieceProcessor, lines: list[str]
) -> list[str]:
    sources = pieces.encode(lines, out_type=str)
    limit = 2 * max(map(len, sources)) + 10
    found = translator.translate_batch(
        sources, beam_size=5, max_batch_size=64, max_decoding_length=limit
    )
    return pieces.decode([result.hypotheses[0] for result in found])


if __name__ == "__main__":
    told = brief()
    exported = Path(told.folder, "exported")
    pieces = SentencePieceProcessor(str(exported / "sentencepiece.model"))
    translator = Translator(
        str(exported),
        compute_type=told.kind,
        inter_threads=told.workers,
        intra_threads=max(told.threads // told.workers, 1),
    )
    lines = Path(told.folder, "source").read_text(encoding="utf-8").splitlines()
    take_turns(lambda: len(translate(translator, pieces, lines)))
