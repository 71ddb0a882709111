"""What a published translation model has beyond our settings, and reading that from its files."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError

from seqloom.data.records import Record
from seqloom.errors import InputError
from seqloom.pretrained.published import Published
from seqloom.pretrained.stock import blaming, complete_config
from seqloom.settings.data import VOCABULARY_LIMIT
from seqloom.settings.schema import Flat

Small = Annotated[int, Field(ge=1, le=1000)]


@dataclass(frozen=True)
class Architecture(Record):
    file_name = "architecture.json"

    family: Literal["t5", "marian", "m2m_100"]
    """NLLB is an M2M-100 with other languages."""
    tokens: Annotated[int, Field(ge=3, le=VOCABULARY_LIMIT)]
    """The size of the vocabulary as it was published."""
    start_id: Annotated[int, Field(ge=0)]
    """What the decoder reads first."""
    decoder_layers: Small
    head_size: Small
    activation: Literal["relu", "gelu", "gelu_new", "silu", "swish"]
    is_gated: bool = False
    scales_words: bool = True
    """Whether embeddings are multiplied by the root of the width."""
    epsilon: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    buckets: Literal[0] | Annotated[int, Field(ge=4, le=1000)] = 0
    farthest: Annotated[int, Field(ge=0, le=100_000)] = 0
    targets: tuple[str, ...] = ()
    """The only languages that it writes, where its tokens do not tell. Tuning lifts that."""
    is_tuned: bool = False


def read_architecture(published: Published) -> tuple[Architecture, Flat]:
    """Return it with the settings of its shape."""
    with blaming(f"the configuration of {published.name}"):
        config = published.config | complete_config(published.config)
        fields, shape = (
            _t5(config, published) if published.architecture == "t5" else _bart(config, published)
        )
    fields |= {"family": published.architecture, "tokens": config["vocab_size"]}
    try:
        architecture = TypeAdapter(Architecture).validate_python(fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(
            f"the configuration of {published.name} is faulty: {first['loc'][0]}: {first['msg']}"
        ) from error
    if architecture.buckets and architecture.farthest <= architecture.buckets // 2:
        raise InputError(f"the configuration of {published.name} has more buckets than distances")
    keys = "layers", "width", "heads", "ffn", "norm", "tied"
    return architecture, {f"model.{key}": value for key, value in zip(keys, shape, strict=True)}


def _t5(config: Flat, published: Published) -> tuple[Flat, tuple[Any, ...]]:
    """Its first version scales the decoder's output, and only that has a tied output layer."""
    given = published.config
    is_first = given.get("scale_decoder_outputs", given.get("tie_word_embeddings", True))
    kind = config["feed_forward_proj"]
    tasks = config.get("task_specific_params") or () if is_first else ()
    fields = {
        "start_id": config.get("decoder_start_token_id") or 0,
        "decoder_layers": config["num_decoder_layers"],
        "head_size": config["d_kv"],
        "activation": "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-"),
        "is_gated": kind.startswith("gated-"),
        "epsilon": config["layer_norm_epsilon"],
        "buckets": config["relative_attention_num_buckets"],
        "farthest": config["relative_attention_max_distance"],
        "targets": [task.rpartition("_to_")[2] for task in tasks if "_to_" in task],
    }
    sizes = (config[key] for key in ("num_layers", "d_model", "num_heads", "d_ff"))
    return fields, (*sizes, "pre", bool(is_first))


def _bart(config: Flat, published: Published) -> tuple[Flat, tuple[Any, ...]]:
    published.require_values(
        {
            "decoder_attention_heads": config["encoder_attention_heads"],
            "decoder_ffn_dim": config["encoder_ffn_dim"],
            "share_encoder_decoder_embeddings": True,
            "tie_word_embeddings": True,
        }
    )
    fields = {
        "start_id": config["decoder_start_token_id"],
        "decoder_layers": config["decoder_layers"],
        "head_size": config["d_model"] // config["encoder_attention_heads"],
        "activation": config["activation_function"],
        "scales_words": config["scale_embedding"],
    }
    keys = "encoder_layers", "d_model", "encoder_attention_heads", "encoder_ffn_dim"
    norm = "post" if published.architecture == "marian" else "pre"
    return fields, (*(config[key] for key in keys), norm, True)
