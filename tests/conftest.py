import gc
import io
import json
import logging
import os
import sys
from functools import cache
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from corpora import TINY, tiny, write_all
from hypothesis import settings
from published import publish

import seqloom
from seqloom.cli import main
from seqloom.kernels.devices import cpu_as_gpu
from seqloom.kernels.gpu.fusion import Fused
from seqloom.tasks.custom.corpus import seed_generators

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")


@pytest.fixture(scope="session", autouse=True)
def surroundings(tmp_path_factory):
    """A cache of its own, and one thread, as tests run side by side."""
    torch.set_num_threads(1)
    gc.freeze()  # collections would otherwise go through all that has been imported
    logging.getLogger("seqloom").setLevel(logging.INFO)  # as the first test of a command leaves it
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SEQLOOM_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(autouse=True)
def seeded():
    """No test's draws depend on chance, or on the tests that ran before it."""
    seed_generators(0)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_all(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def real():
    """The folder of public data sets."""
    if not Path(os.environ.get("SEQLOOM_DATA") or "/nowhere").is_dir():
        pytest.skip("SEQLOOM_DATA does not name a folder of public data sets")
    return Path(os.environ["SEQLOOM_DATA"]).resolve()


@pytest.fixture(scope="session")
def golden(real):
    if not (path := real.parent / "spec" / "golden.json").is_file():
        pytest.skip("GluonNLP's reference values, spec/golden.json, are not beside SEQLOOM_DATA")
    return json.loads(path.read_bytes())


@pytest.fixture(params=["cpu", "cpu-as-gpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """The CPU's paths, a GPU's paths on the CPU with nothing compiled, and a GPU."""
    if request.param != "cpu-as-gpu":
        yield request.param
        return
    monkeypatch.setattr(Fused, "_compiled", property(lambda fused: fused.plain))
    with cpu_as_gpu():
        yield "cpu"


@pytest.fixture(params=TINY)
def task(request):
    return request.param


@pytest.fixture
def train(data, tmp_path):
    numbers = count()

    def run(task, changes=None, out=None):
        return seqloom.train(
            task, out or tmp_path / f"run{next(numbers)}", tiny(task, data, changes)
        )

    return run


@pytest.fixture(scope="session")
def trained(data, tmp_path_factory):
    """A finished run of a task, which tests must not change."""
    return cache(
        lambda task: seqloom.train(task, tmp_path_factory.mktemp(task) / "run", tiny(task, data))
    )


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """A tiny model of an architecture, with a task's head, which tests must not change."""
    folder = tmp_path_factory.mktemp("published")
    made = cache(lambda kind, task: publish(folder / f"{kind}-{task}", kind, task))
    return lambda kind, task="embed": made(kind, task)


@pytest.fixture
def cli(capfd, monkeypatch):
    def run(*words, stdin=b"", status=0):
        given = io.BufferedReader(io.BytesIO(stdin.encode() if isinstance(stdin, str) else stdin))
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(given))
        capfd.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(word) for word in words])
        out, err = capfd.readouterr()
        assert stop.value.code == status, err
        return SimpleNamespace(out=out, err=err, lines=out.split("\n")[:-1])

    return run
