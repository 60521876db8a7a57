"""Files that survive a kill at any moment, and readers that refuse damaged or oversized ones."""

import contextlib
import itertools
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from sounder.errors import CheckpointError

MAX_TEXT_BYTES = 16_000_000
_IN_USE, _IN_USE_SECONDS = (5, 32), 5.0
"""Windows' ERROR_ACCESS_DENIED and ERROR_SHARING_VIOLATION, and how long to wait for them to pass."""


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write into an error that names the path."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Could not write {path}: {error.strerror}.") from error


def unused_folder(title: str) -> Path:
    """Return a new path under runs/, named by the title and the time."""
    stem = f"{title}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
    return next(path for name in names if not (path := Path("runs", name)).exists())


def sync_folder(path: Path) -> None:
    """Make a rename in this folder durable."""
    if sys.platform != "win32":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            with contextlib.suppress(OSError):  # Some network file systems cannot.
                os.fsync(descriptor)
        finally:
            os.close(descriptor)


def when_free(change: Callable[..., object], *arguments: object) -> None:
    """Rename or delete something. Windows refuses while a reader or a virus scanner has it, or a file in it, open."""
    deadline = time.monotonic() + _IN_USE_SECONDS
    while True:
        try:
            change(*arguments)
            return
        except PermissionError as error:
            if getattr(error, "winerror", None) not in _IN_USE or time.monotonic() > deadline:
                raise
        time.sleep(0.02)


def write_atomic(path: Path, data: bytes) -> None:
    """Replace a file whole, or leave it as it was."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        when_free(partial.replace, path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise CheckpointError(f"Could not write {path}: {error.strerror}.") from error


def _read_small(path: Path) -> bytes:
    try:
        if (size := path.stat().st_size) > MAX_TEXT_BYTES:
            raise CheckpointError(
                f"{path} is {size / 1e6:,.0f} MB; the limit is {MAX_TEXT_BYTES / 1e6:.0f} MB."
            )
        with path.open("rb") as file:
            return file.read(MAX_TEXT_BYTES)
    except OSError as error:
        raise CheckpointError(f"Could not read {path}: {error.strerror}.") from error


def read_text(path: Path) -> str:
    """A small file that a person may have written, in UTF-8 or, as Windows PowerShell does, UTF-16."""
    from charset_normalizer import from_bytes

    text = from_bytes(_read_small(path), cp_isolation=["utf_8", "utf_16"], threshold=math.inf).best()
    if text is None:
        raise CheckpointError(f"{path} is not UTF-8 text. Save it in that encoding.")
    return str(text)


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(_read_small(path))
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is damaged: {error}.") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} is damaged: it holds no JSON object.")
    return value


def encode_lines(records: Iterable[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def append_line(path: Path, record: dict[str, Any]) -> None:
    with writing(path), path.open("ab") as file:
        file.write(encode_lines([record]))


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The records of a JSON Lines file, without a last line that is still being written or was cut short."""
    if not path.exists():
        return []
    records = []
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_TEXT_BYTES), b""), 1):
            if not line.endswith(b"\n") and len(line) < MAX_TEXT_BYTES:
                break
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                raise CheckpointError(f"{path} is damaged at line {number}. Mend or delete that line.")
            records.append(record)
    return records
