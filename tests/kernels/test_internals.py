"""What is done without the private interfaces of PyTorch and Numba."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import assert_same_run

import seqloom
from seqloom.kernels import numba_internals, torch_internals

pytestmark = pytest.mark.quick

PRIVATE = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|\baten\._|\bnumba\.core|\bnumba(\.\w+)*\._[a-z]")


def test_only_two_files_use_them():
    sources = Path(seqloom.__file__).parent.rglob("*.py")
    users = {path.name for path in sources if PRIVATE.search(path.read_text(encoding="utf-8"))}
    assert users == {"torch_internals.py", "numba_internals.py"}


@pytest.mark.parametrize("rule", ["sgd", "speech-sgd", "bert-adam", "muon"])
def test_training_needs_no_operations_on_lists(rule, train, monkeypatch):
    changes = {"optimizer.name": rule, "optimizer.weight_decay": 0.1, "train.precision": "float64"}
    wanted = train("word-lm", changes)
    monkeypatch.setattr(torch_internals, "torch", SimpleNamespace(_C=torch._C))
    assert_same_run(train("word-lm", changes), wanted, 1e-9)


def test_a_kernel_is_compiled_without_the_cache(monkeypatch):
    def missing():
        raise ImportError

    monkeypatch.setattr(numba_internals, "_cache_class", missing)
    assert numba_internals.jit("int64(int64)")(lambda x: x + 1)(2) == 3
