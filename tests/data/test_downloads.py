"""`seqloom download`, against a server on loopback."""

import gzip
import hashlib
import io
import shlex
import tarfile
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from support import needs_posix

from seqloom.data import downloads

pytestmark = pytest.mark.quick


@pytest.fixture
def serve(monkeypatch):
    """Serve other content under a data set's file names."""
    served, requests = {}, []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            content, cut = served[self.path]
            requests.append(self.path)
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[: len(content) // 2] if cut else content)

        def log_message(self, *_):
            pass

    def offer(name, content, summed=None, cut=False):
        public = downloads.find_public(name)
        served.update({f"/{name}/{file}": (content, cut) for file in public.files})
        checksum = hashlib.sha256(summed or content).hexdigest()
        monkeypatch.setattr(
            downloads, "PUBLIC", [replace(public, files=dict.fromkeys(public.files, checksum))]
        )
        return requests

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("SEQLOOM_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield offer
        server.shutdown()


def recordings(data):
    sounds, packed = sorted(data.glob("*.wav")), io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        names = "1_ann_0.wav", "1_ann_5.wav", "2_ann_6.wav", "../../escape.wav"
        for name, sound in zip(names, sounds, strict=False):
            archive.add(sound, f"set-1.0/recordings/{name}")
    return packed.getvalue(), b"".join(sound.read_bytes() for sound in sounds[:3])


@pytest.mark.parametrize("name", [public.name for public in downloads.PUBLIC])
@needs_posix
def test_the_printed_command_finds_its_data(name, serve, data, tmp_path, cli):
    text = (data / "train.txt").read_bytes()
    requests = serve(
        name, *{"fsdd": recordings(data), "multi30k": [gzip.compress(text)]}.get(name, [text])
    )
    result = cli("download", name, "--to", tmp_path / "my data")
    assert "Terms: " in result.out
    assert "examples" in cli("check", *shlex.split(result.lines[-1])[2:-2]).out
    cli("download", name, "--to", tmp_path / "my data")
    assert len(requests) == len(set(requests))
    assert not list(tmp_path.rglob("escape*"))


@pytest.mark.parametrize("name", ["shakespeare", "fsdd"])
@pytest.mark.parametrize("fault", [{"cut": True}, {"summed": b"something else"}])
def test_a_cut_connection_or_a_wrong_checksum_leaves_nothing(
    name, fault, serve, data, tmp_path, cli
):
    serve(name, recordings(data)[0], **fault)
    assert "could not fetch" in cli("download", name, "--to", tmp_path, status=2).err
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_the_checksums_are_those_of_the_real_files(real):
    for name in "ptb", "shakespeare":
        for file, checksum in downloads.find_public(name).files.items():
            assert hashlib.sha256((real / name / file).read_bytes()).hexdigest() == checksum


@pytest.mark.parametrize(
    ("name", "edited"),
    [("shakespeare", "input.txt"), ("multi30k", "val.de"), ("fsdd", "train.tsv")],
)
def test_a_second_download_loses_nothing_of_the_users(name, edited, serve, data, tmp_path, cli):
    serve(name, *{"fsdd": recordings(data), "multi30k": [gzip.compress(b"x")]}.get(name, [b"x"]))
    cli("download", name, "--to", tmp_path)
    original = (path := tmp_path / name / edited).read_bytes()
    (added := tmp_path / name / "recordings/mine.wav").parent.mkdir(exist_ok=True)
    for file in path, added:
        file.write_bytes(b"mine")
    cli("download", name, "--to", tmp_path)
    assert path.read_bytes() == original
    assert added.read_bytes() == path.with_name(f"{edited}.bak").read_bytes() == b"mine"
