"""What a run of `fit` keeps, so that a later call can go on with it."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from seqloom.errors import InputError, first_few
from seqloom.files import read_json, write_json
from seqloom.settings.schema import Flat
from seqloom.tasks.custom.fingerprint import describe_model, model_differences
from seqloom.tasks.custom.settings import RECIPE

_FILE = "fit.json"


@dataclass(frozen=True)
class FitAssets:
    recipe: Flat
    """The defaults that the run began with. Each call's overrides are applied to these."""
    model: dict[str, Any]
    """The description of the model that it began with."""

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        is_double = next(model.parameters()).dtype == torch.float64
        precision = {"train.precision": "float64"} if is_double else {}
        return cls(RECIPE | precision, describe_model(model))

    @classmethod
    def load(cls, folder: Path) -> Self:
        try:
            return cls(**read_json(folder / _FILE))
        except TypeError as error:
            raise InputError(f"{folder / _FILE} is damaged: {error}") from error

    def save(self, folder: Path) -> None:
        write_json(folder / _FILE, asdict(self))

    def refuse_other_model(self, model: nn.Module, run: Path) -> None:
        if differences := model_differences(self.model, describe_model(model)):
            raise InputError(
                f"the model is not what {run} started with: {first_few(differences)}; "
                "restore it, or give fit another folder"
            )
