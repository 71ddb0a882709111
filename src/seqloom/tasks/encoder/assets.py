"""What every model of this family has beside its weights."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from seqloom.errors import InputError
from seqloom.pretrained.published import Origin
from seqloom.tasks.encoder.pooling import Pooling
from seqloom.tasks.encoder.stock import ARCHITECTURES
from seqloom.tasks.encoder.wordpiece import WordPieces


@dataclass
class Imported:
    """Where a model of Hugging Face is from, and what it lacks."""

    name: str
    folder: Path
    untrained: list[str]
    """The weights of its pre-training heads that it came without."""
    unfetched: str = ""
    """A file on how it pools, which the hub may have and could not be asked for."""
    has_warned: bool = False

    @property
    def fills_masks(self) -> bool:
        return not any(name.startswith("masked_lm.") for name in self.untrained)

    def pooling_folder(self) -> Path:
        if self.unfetched:
            raise InputError(
                f"the cached copy of {self.name} lacks {self.unfetched}, which says how a model "
                "makes its vectors; run this once with Hugging Face in reach and without "
                "HF_HUB_OFFLINE"
            )
        return self.folder


@dataclass(frozen=True)
class EncoderAssets:
    tokenizer: WordPieces
    origin: Origin | None = field(default=None, kw_only=True)
    """The published model that it comes of, if any."""
    imported: Imported | None = field(default=None, kw_only=True)
    """Only a published model that is used as it is has this."""

    @property
    def config(self) -> dict[str, Any] | None:
        """The configuration of its stock module. Our own BERT has none."""
        return self.origin.config if self.origin else None

    def pooling(self) -> Pooling:
        return Pooling.read(self.imported.pooling_folder()) if self.imported else Pooling()

    def save(self, folder: Path) -> None:
        self.tokenizer.save(folder)
        if self.origin:
            self.origin.save(folder)


def read_encoder_assets(folder: Path) -> tuple[WordPieces, Origin | None]:
    origin = Origin.find(folder)
    is_stock = bool(origin and origin.config)
    if origin and origin.config and origin.config.get("model_type") not in ARCHITECTURES:
        raise InputError(f"{folder / origin.file_name} is damaged: it names no known architecture")
    return WordPieces.read(folder / "tokenizer.json", is_stock=is_stock), origin
