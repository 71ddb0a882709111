"""What differs on a GPU, a Mac or Windows, shown by adding or taking away a feature."""

import pytest
import torch
import torch.distributed as dist

from seqloom import InputError
from seqloom.data.layout import TimeMajor
from seqloom.nn.lstm import LSTMLayer
from seqloom.parallel import machine
from seqloom.parallel.world import World, backend
from seqloom.settings.trainer import ParallelSettings, TrainSettings
from seqloom.training.launch import open_engine


@pytest.mark.parametrize(("present", "chosen"), [("cuda", "cuda:0"), ("mps", "cpu")])
def test_auto_takes_no_accelerator_but_cuda(present, chosen, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device(present))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    assert machine.find_device("auto") == torch.device(chosen)
    assert machine.find_device(present) == torch.device(present, 0)


def test_a_run_says_its_device_and_precision(train, caplog):
    train("word-lm", {"train.precision": "float32"})
    assert caplog.messages.count("training on cpu, in float32") == 1


@pytest.mark.parametrize("has_nccl", [True, False])
def test_nccl_is_asked_for_only_where_pytorch_has_it(has_nccl, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: has_nccl)
    assert ("nccl" in backend()) == has_nccl


def test_ranks_may_not_share_their_devices(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    parallel = ParallelSettings(devices=["cuda:0", "cuda:1"])
    with (
        pytest.raises(InputError, match=r"spread the layers with parallel\.stages"),
        open_engine(None, World(size=2), TrainSettings(steps=1), parallel),
    ):
        pass


def test_bfloat16_leaves_pytorchs_lstm_in_float32():
    layer, layout = LSTMLayer(4, 6), TimeMajor([3, 2])
    x, state = torch.randn(5, 4), torch.randn(2, layer.state_size)
    with torch.autocast("cpu", torch.bfloat16):
        found = layer.run_cudnn(x, layout, state)
    torch.testing.assert_close(found, layer.run_cudnn(x, layout, state), rtol=0, atol=0)
