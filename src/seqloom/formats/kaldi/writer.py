"""Writing matrices as a Kaldi archive, with its index if one is asked for."""

import struct
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from seqloom.errors import InputError
from seqloom.files import PathLike
from seqloom.formats.kaldi.archives import SPECIFIER
from seqloom.formats.kaldi.locations import is_command, vet_command
from seqloom.formats.outputs import is_stream, writing


def write_matrices(
    specifier: str,
    matrices: Iterable[tuple[str, NDArray[Any]]],
    inputs: Sequence[PathLike],
    *,
    allow_commands: bool,
    overwrite: bool,
) -> int:
    """Write the matrices under their keys, and return how many there were.

    The specifier is `ark:FILE`, `ark,t:FILE` or `ark,scp:ARK,SCP`. FILE may be `-` or `| command`.
    """
    match = SPECIFIER.fullmatch(specifier.strip())
    options = match[1].lower().split(",") if match else []
    places = [x.strip() for x in match[2].split(",", "scp" in options)] if match else []
    if "ark" not in options or not all(places) or len(places) != 1 + ("scp" in options):
        raise InputError(
            f"the output must be ark:FILE, ark,t:FILE or ark,scp:ARK,SCP, not {specifier!r}"
        )
    if len(places) > len({Path(place).resolve() for place in places}):
        raise InputError(f"the archive and its index need a file each, not {specifier!r}")
    if len(places) > 1 and (is_command(places[0]) or is_stream(places[0])):
        raise InputError(f"an index points into a file, so {places[0]} cannot be its archive")
    serialised = _as_text if "t" in options else _as_binary
    outputs = [
        _piping(x, allow_commands) if is_command(x) else writing(x, inputs, overwrite=overwrite)
        for x in places
    ]
    count = 0
    with ExitStack() as stack:
        archive, *indexes = map(stack.enter_context, outputs)
        for key, matrix in matrices:
            archive.write(f"{key} ".encode(errors="surrogateescape"))
            for index in indexes:
                line = f"{key} {places[0]}:{archive.tell()}\n"
                index.write(line.encode(errors="surrogateescape"))
            archive.write(serialised(np.ascontiguousarray(matrix, "<f4")))
            archive.flush()
            count += 1
    return count


def _as_binary(matrix: NDArray[np.float32]) -> bytes:
    rows, columns = matrix.shape
    return b"\0BFM " + struct.pack("<bibi", 4, rows, 4, columns) + matrix.tobytes()


def _as_text(matrix: NDArray[np.float32]) -> bytes:
    row = "\n  " + "%.7g " * matrix.shape[1]
    return f" [{''.join(row % tuple(values) for values in matrix.tolist())}]\n".encode()


@contextmanager
def _piping(command: str, is_allowed: bool) -> Iterator[IO[bytes]]:
    vet_command(command, is_allowed, "the output")
    process = subprocess.Popen(command.strip("|"), shell=True, stdin=subprocess.PIPE)
    assert process.stdin is not None
    has_read_all = False
    try:
        with suppress(BrokenPipeError), process.stdin:
            yield process.stdin
            has_read_all = True
    finally:
        status = process.wait()
    if status or not has_read_all:
        problem = f"failed with status {status}" if status else "did not read all of the output"
        raise InputError(f"the command {process.args!r} {problem}")
