"""BERT's compiled layers give what its modules do."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from seqloom.kernels.cpu.products import Arithmetic, Precision
from seqloom.kernels.cpu.stacks.encoder_stack import CompiledEncoder, _gelu
from seqloom.pretrained.adapters import add_lora
from seqloom.tasks.encoder.model import BertEncoder, SequenceBatch
from seqloom.tasks.encoder.settings import BertModelSettings

pytestmark = pytest.mark.quick


@pytest.fixture
def model():
    model = BertEncoder(50, BertModelSettings(layers=2, width=96, heads=3, ffn=200)).eval()
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    return model.requires_grad_(False)


def batch_of(lengths):
    chance = np.random.default_rng(0)
    return SequenceBatch.of([chance.integers([50, 2], size=(length, 2)) for length in lengths])


@pytest.mark.parametrize("lengths", [[1], [7, 2, 17], [300, 97, 3]])
@pytest.mark.parametrize(
    ("precision", "error"),
    [(Precision.FLOAT32, 2e-5), (Precision.BFLOAT16, 0.05), (Precision.INT8, 0.2)],
)
def test_outputs_are_those_of_the_modules(model, lengths, precision, error):
    batch = batch_of(lengths)
    wanted, firsts = model(batch), batch.layout.offsets[:-1]
    arithmetic = Arithmetic(precision, frozen=True)
    with arithmetic.in_use():
        found = model(batch)
        assert torch.equal(model.output_at(batch, firsts), found[firsts])
        assert model.output_at(batch, firsts[:0]).shape == (0, 96)
    assert isinstance(arithmetic.kept[model], CompiledEncoder)
    assert_close(found, wanted, rtol=0, atol=error)


@pytest.mark.parametrize("precision", Precision)
@pytest.mark.parametrize("lengths", [[2], [5, 3], [300, 200, 5]])
def test_no_bit_depends_on_the_threads_or_the_other_texts(model, lengths, precision, monkeypatch):
    monkeypatch.setattr("seqloom.kernels.cpu.stacks.phases._WEIGHTS_OF_A_TASK", 1)
    with Arithmetic(precision, frozen=True).in_use():
        alone = model(batch_of(lengths[:1]))
        torch.set_num_threads(3)
        try:
            assert torch.equal(model(batch_of(lengths))[: lengths[0]], alone)
        finally:
            torch.set_num_threads(1)


def test_adapters_that_are_not_merged_still_count(model):
    add_lora(model.encoder, rank=2, seed=0)
    for weight in model.requires_grad_(False).parameters():
        weight += 0.05 * torch.randn_like(weight)
    wanted = model(batch_of([9]))
    with Arithmetic(frozen=True).in_use():
        assert_close(model(batch_of([9])), wanted, rtol=0, atol=2e-5)


def test_gelu_is_exact_near_and_far():
    x = torch.cat([torch.linspace(-8, 8, 1001), torch.tensor([-1e4, 1e4])])[None]
    found = x.clone()
    _gelu(found.numpy())
    assert_close(found.double(), F.gelu(x.double()), rtol=2e-7, atol=1e-6)
