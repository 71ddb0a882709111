"""Whisper for CTranslate2, in the folder that faster-whisper opens."""

from pathlib import Path
from tempfile import TemporaryDirectory

from seqloom.errors import import_extra
from seqloom.pretrained.stock import library
from seqloom.tasks.builder import Bundle
from seqloom.tasks.speech.whisper import exchange


def write(bundle: Bundle, folder: Path, int8: bool = False) -> None:
    """CTranslate2's own converter starts from the export for transformers."""
    library()
    converters = import_extra("ctranslate2.converters", "ctranslate2")
    with TemporaryDirectory(dir=folder) as scratch:
        exchange.write(bundle, Path(scratch))
        converted = Path(scratch, "converted")
        converters.TransformersConverter(scratch).convert(
            str(converted), quantization="int8" if int8 else None
        )
        for file in list(converted.iterdir()):
            file.rename(folder / file.name)
    exchange.write_beside_model(bundle, folder)
