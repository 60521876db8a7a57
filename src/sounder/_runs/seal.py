"""Checksums, by which a file that still parses is known to be damaged."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sounder.errors import CheckpointError

KEY = "seal"


def checksum(arrays: Mapping[str, np.ndarray]) -> int:
    total = 0
    for name in sorted(arrays):
        total = zlib.crc32(arrays[name].ravel().data, total)
    return total


def _seal_of(record: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(record).encode())


def sealed(record: Mapping[str, Any]) -> str:
    """The record as JSON, with a checksum of itself under `KEY`."""
    return json.dumps({**record, KEY: _seal_of(record)})


def unsealed(record: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """The record without its seal, if that matches. The first release wrote none."""
    rest = {key: value for key, value in record.items() if key != KEY}
    if KEY in record and record[KEY] != _seal_of(rest):
        raise CheckpointError(f"{path} is damaged: its checksum does not match.")
    return rest
