"""The shape of a published causal model, read from its configuration for transformers."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, Field, ValidationError, model_validator

from seqloom.errors import InputError
from seqloom.kernels.cpu.rotation import wavelengths_of
from seqloom.pretrained.tuning import Shape
from seqloom.settings.data import VOCABULARY_LIMIT
from seqloom.settings.recipe import Layers, Width
from seqloom.settings.schema import Positive


def _named(*names: str, **others: Any) -> Any:
    return Field(validation_alias=AliasChoices(*names), **others)


class Rotation(BaseModel, frozen=True):
    kind: Literal["default", "linear", "llama3"] = _named("rope_type", "type", default="default")
    rope_theta: Annotated[float, Field(gt=1, lt=1e30)] = 10_000
    factor: Annotated[float, Field(ge=1, lt=1e6)] = 1
    low_freq_factor: Positive = 1
    high_freq_factor: Positive = 4
    original_max_position_embeddings: Annotated[int, Field(ge=1)] = 8192
    partial_rotary_factor: Annotated[float, Field(ge=1, le=1)] = 1

    def stretch(self, wavelength: float) -> float:
        """Say by how much a pair of columns turns more slowly than it did in pre-training."""
        if self.kind != "llama3":
            return self.factor if self.kind == "linear" else 1
        turns = self.original_max_position_embeddings / (2 * math.pi * wavelength)
        band = max(self.high_freq_factor - self.low_freq_factor, 1e-9)
        kept = min(max((turns - self.low_freq_factor) / band, 0), 1)
        return 1 / (kept + (1 - kept) / self.factor)


class Architecture(BaseModel, frozen=True):
    """A field with one possible value is a choice of the library's that is not supported."""

    family: Literal["gpt2", "llama", "qwen2", "qwen3"] = _named("model_type")
    tokens: Annotated[int, Field(ge=3, le=VOCABULARY_LIMIT)] = _named("vocab_size")
    layers: Layers = _named("num_hidden_layers", "n_layer")
    width: Width = _named("hidden_size", "n_embd")
    heads: Layers = _named("num_attention_heads", "n_head")
    key_heads: Layers = _named("num_key_value_heads")
    head_size: Annotated[int, Field(ge=2, le=1024, multiple_of=2)] = _named("head_dim")
    ffn: Width = _named("intermediate_size", "n_inner")
    positions: Annotated[int, Field(ge=2, le=10**8)] = _named(
        "max_position_embeddings", "n_positions"
    )
    epsilon: Annotated[float, Field(gt=0, lt=1)] = _named("rms_norm_eps", "layer_norm_epsilon")
    is_tied: bool = _named("tie_word_embeddings")
    attention_bias: bool = False
    rotation: Rotation
    activation_function: Literal["gelu_new", "gelu_pytorch_tanh"] = "gelu_new"
    hidden_act: Literal["silu"] = "silu"
    mlp_bias: Literal[False] = False
    use_sliding_window: Literal[False] = False
    scale_attn_weights: Literal[True] = True
    scale_attn_by_inverse_layer_idx: Literal[False] = False

    @classmethod
    def of(cls, config: dict[str, Any], name: object) -> Self:
        try:
            return cls.model_validate(_with_defaults(config))
        except ValidationError as error:
            first = error.errors()[0]
            key = first["loc"][-1] if first["loc"] else "its shape"
            fault = f"{key} is faulty or not supported: {first['msg']}"
        except (TypeError, ValueError, ArithmeticError) as error:
            fault = f"a size is faulty: {error}"
        raise InputError(f"in the configuration of {name}, {fault}")

    @model_validator(mode="after")
    def _has_whole_groups(self) -> Self:
        if self.heads % self.key_heads:
            raise ValueError("num_key_value_heads must divide num_attention_heads")
        return self

    @property
    def is_gpt2(self) -> bool:
        return self.family == "gpt2"

    @property
    def wavelengths(self) -> tuple[float, ...]:
        """GPT-2 learns its positions, and turns nothing."""
        plain = wavelengths_of(self.head_size, self.rotation.rope_theta)
        return tuple(math.inf if self.is_gpt2 else x * self.rotation.stretch(x) for x in plain)

    @property
    def shape(self) -> Shape:
        """A gated block counts as a plain one with as many weights."""
        ffn = self.ffn if self.is_gpt2 else 3 * self.ffn // 2
        return Shape(self.layers, self.width, ffn, self.tokens * (2 - self.is_tied))


def _with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """Fill in what the library would. Older releases of it wrote the rotation otherwise."""
    given = {key: value for key, value in config.items() if value is not None}
    family = given.get("model_type")
    width = given.get("hidden_size", given.get("n_embd", 0))
    heads = given.get("num_attention_heads", given.get("n_head", 1))
    rotation = {"rope_theta": given.get("rope_theta", 10_000)}
    rotation |= given.get("rope_scaling") or given.get("rope_parameters") or {}
    defaults = {
        "num_key_value_heads": heads,
        "head_dim": 128 if family == "qwen3" else width // heads,
        "tie_word_embeddings": family == "gpt2",
        **({"n_inner": 4 * width, "layer_norm_epsilon": 1e-5} if family == "gpt2" else {}),
        **({} if family == "gpt2" else {"rms_norm_eps": 1e-6}),
    }
    return defaults | given | {"rotation": rotation}
