"""Compiled layers and search steps, held to the modules and to the whole forward pass."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from seqloom.data.layout import RowMajor
from seqloom.kernels.cpu.products import Arithmetic, Precision
from seqloom.kernels.cpu.stacks.relu_layers import CompiledLayers
from seqloom.nn.transformer import CachedDecoder, Decoder, Encoder
from seqloom.parallel.lanes import Lanes
from seqloom.tasks.translation.models.transformer import Transformer
from seqloom.tasks.translation.settings import TransformerModelSettings

pytestmark = pytest.mark.quick

TOKENS, WIDTH, BEAM = 20, 32, 3
SOURCES = RowMajor(np.array([5, 1, 19]))


def random_model(**choices):
    settings = TransformerModelSettings(layers=2, width=WIDTH, heads=2, ffn=72, **choices)
    return shaken(Transformer(TOKENS, settings))


def shaken(model):
    for weight in model.eval().requires_grad_(False).parameters():
        weight.add_(0.1 * torch.randn_like(weight))
    return model


def random_steps(count):
    """Each step's tokens, parents and owners. The second sentence finishes halfway."""
    rng = np.random.default_rng(0)
    before = np.arange(len(SOURCES.lengths))
    for step in range(count):
        owners = np.repeat([0, 1, 2] if step < count // 2 else [0, 2], BEAM)
        parents = np.array([rng.choice(np.flatnonzero(before == owner)) for owner in owners])
        yield rng.integers(TOKENS, size=len(owners)), parents, owners
        before = owners


@pytest.mark.parametrize("precision", [Precision.FLOAT32, Precision.INT8])
@pytest.mark.parametrize("positions", ["rotary", "paper"])
@pytest.mark.parametrize("norm", ["pre", "post"])
def test_the_compiled_decoder_steps_as_its_modules_do(norm, positions, precision):
    model, memory = random_model(norm=norm, positions=positions), torch.randn(25, WIDTH)
    # In int8, an input that differs in its last bit can be rounded a whole step apart.
    tolerance = 1e-4 if precision == Precision.FLOAT32 else 0.1
    with torch.no_grad(), Lanes(False, threads=1), Arithmetic(precision, frozen=True).in_use():
        compiled, plain = (
            CachedDecoder(model.target_embedding, model.decoder, memory, SOURCES) for _ in range(2)
        )
        plain.step = model.decoder.step
        assert isinstance(compiled.step.__self__, CompiledLayers)
        for step in random_steps(20):
            assert_close(compiled(*step), plain(*step), rtol=0, atol=tolerance)


def test_the_compiled_decoder_has_the_biases_of_attention():
    model, memory = random_model(), torch.randn(25, WIDTH)
    decoder = shaken(Decoder(replace(model.shape, attention_bias=True), 2))
    with torch.no_grad(), Lanes(False, threads=1), Arithmetic(frozen=True).in_use():
        compiled, plain = (
            CachedDecoder(model.target_embedding, decoder, memory, SOURCES) for _ in range(2)
        )
        plain.step = decoder.step
        assert isinstance(compiled.step.__self__, CompiledLayers)
        for step in random_steps(6):
            assert_close(compiled(*step), plain(*step), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "choices",
    [{}, {"pre_norm": False, "rotary": False}, {"rms": True, "buckets": 8, "farthest": 16}],
)
def test_compiled_layers_read_whole_sequences_as_their_modules_do(choices):
    shape, targets = replace(random_model().shape, **choices), RowMajor(np.array([300, 2, 7]))
    encoder, decoder = (shaken(kind(shape, 2)) for kind in (Encoder, Decoder))
    x, y = torch.randn(25, WIDTH), torch.randn(309, WIDTH)
    frozen = Arithmetic(frozen=True)
    with torch.no_grad(), Lanes(False, threads=1), frozen.in_use():
        found = decoder(y, targets, encoder(x, SOURCES), SOURCES)
    assert all(isinstance(frozen.kept[stack], CompiledLayers) for stack in (encoder, decoder))
    assert_close(found, decoder(y, targets, encoder(x, SOURCES), SOURCES), rtol=0, atol=1e-4)


@torch.no_grad()
def test_places_in_the_cache_are_used_again_and_none_too_soon():
    model, memory, length = random_model(), torch.randn(25, WIDTH), 60
    decoder = CachedDecoder(model.target_embedding, model.decoder, memory, SOURCES)
    history = np.empty((len(SOURCES.lengths), 0), np.int64)
    places_given = 0
    for tokens, parents, owners in random_steps(length):
        found = decoder(tokens, parents, owners)
        history = np.column_stack([history[parents], tokens])
        places_given += len(tokens)

    target, source = RowMajor(np.array([length])), RowMajor(SOURCES.lengths[:1])
    for row in range(BEAM):
        y = model.target_embedding(history[row], target.times)
        wanted = model.decoder(y, target, memory[:5], source)
        assert_close(found[row], wanted[-1], rtol=0, atol=1e-4)
    assert len(decoder.caches[0]) < places_given / 2
