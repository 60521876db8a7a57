"""Tables in files, which pandas reads."""

import csv
import gzip
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from sounder._data.reading import numerals
from sounder._data.reading.options import Options
from sounder._data.reading.parts import NAMES, names_in
from sounder._data.reading.rows import Place
from sounder._specs.columns import EXACT_ENOUGH, plain
from sounder.errors import ConfigError, _import_extra

TEXT_SUFFIXES, PARQUET_SUFFIXES = (".csv", ".tsv", ".txt", ".gz"), (".parquet", ".pq")
_HEAD_BYTES, _TITLE_ROWS, _SAMPLED_ROWS = 2**20, 50, 200
_CHUNK_ROWS = 2**20
_DELIMITERS = ",;\t|"
_TOTALS = ("total", "totals", "grand_total", "sum", "average", "mean", "summe", "gesamt")


def read_parquet(path: Path) -> Any:
    pandas = _import_extra("pandas", "tables")
    _import_extra("pyarrow", "tables")
    try:
        return pandas.read_parquet(path)
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path} cannot be read as a Parquet file: {error}") from None


def read_csv(path: Path, options: Options) -> tuple[Any, str | None]:
    """Return a data frame whose rows are numbered as a spreadsheet numbers them, and the file's decimal mark."""
    pandas = _import_extra("pandas", "tables")
    try:
        encoding, lines = _head(path)
        above, delimiter, header = _header(lines, options)
        sample = csv.reader(lines[above + 1 :][:_SAMPLED_ROWS], delimiter=delimiter, skipinitialspace=True)
        decimal = options.decimal or numerals.decimal_mark(cell for row in sample for cell in row)
        names = {plain(name) for name in names_in(options.parts.get("episodes")) or NAMES["episodes"]}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pandas.errors.DtypeWarning)
            warnings.simplefilter("error", pandas.errors.ParserWarning)
            chunks = pandas.read_csv(
                path,
                encoding=encoding,
                sep=delimiter,
                decimal=decimal if decimal and decimal != delimiter else ".",
                skiprows=above + 1,
                names=range(len(header) + 1),  # One more, to catch the cells of a row that has too many.
                index_col=False,
                dtype={n: str for n, name in enumerate(header) if plain(name) in names},
                skipinitialspace=True,
                skip_blank_lines=False,
                keep_default_na=False,  # "None" and "NA" may be categories.
                na_values=["", "NaN", "nan"],
                chunksize=_CHUNK_ROWS,
            )
            with chunks:
                frame = _joined([_narrowed(chunk, header, options) for chunk in chunks])
    except (OSError, EOFError, ValueError, csv.Error, pandas.errors.ParserWarning) as error:
        raise ConfigError(f"{path} cannot be read as a table: {str(error).strip()}") from None
    frame.index += above + 2
    for row in frame.pop(len(header)).dropna().index:
        raise ConfigError(
            f"In {path}, row {row} has more cells than the header's {len(header)}. A cell that holds "
            f"{delimiter!r} must be in quotation marks."
        )
    frame.columns = [name.strip() for name in header]
    return frame, decimal


def _narrowed(chunk: Any, header: list[str], options: Options) -> dict[int, Any]:
    """Return the columns of some rows. Those that would end up in float32 anyway get it now, to save memory."""
    named = {part: {plain(name) for name in names_in(each) or ()} for part, each in options.parts.items()}
    spaces = {"observations": options.observation_space, "actions": options.action_space, "rewards": None}
    narrow = {name for part, space in spaces.items() if space is None for name in named.get(part, ())}
    narrow -= named.get("time", set()) | set(map(plain, options.categories))
    columns = dict(chunk.items())
    for n in (n for n, name in enumerate(header) if plain(name) in narrow):
        if columns[n].dtype == np.float64 and columns[n].abs().max() < EXACT_ENOUGH:
            columns[n] = columns[n].astype(np.float32)
    return {n: column.copy() for n, column in columns.items()}


def _joined(chunks: list[dict[int, Any]]) -> Any:
    """Return one data frame. The chunks are emptied a column at a time, which frees their memory."""
    pandas, columns = _import_extra("pandas", "tables"), {}
    for n in list(chunks[0]):
        columns[n] = pandas.concat([chunk.pop(n) for chunk in chunks])
    return pandas.DataFrame(columns, copy=False)


def tidied(frame: Any, name: str) -> tuple[Any, Place]:
    """Return a pandas frame without empty rows or totals. An index that has names or times becomes columns."""
    if not hasattr(frame, "iloc"):
        return frame, Place(name, "row {}".format)
    if len(frame.columns) and frame.iloc[:, 0].hasnans:
        frame = frame[frame.notna().any(axis=1)]
    if _ends_with_totals(frame):
        frame = frame.iloc[:-1]
    index = frame.index
    if index.dtype.kind == "M" and index.name is None:
        frame = frame.rename_axis("timestamp")
    if levels := [level for level in frame.index.names if level is not None and level not in frame.columns]:
        frame = frame.reset_index(levels)

    def row(n: int) -> str:
        return f"row {index[n]}" if index.is_unique else f"row {index[n]} (position {n})"

    return frame, Place(name, row)


def _ends_with_totals(frame: Any) -> bool:
    """Return whether the last row begins with a word such as "Total", which no other row has there."""
    for n in range(min(2, frame.shape[1]) if len(frame) > 1 else 0):
        if isinstance(cell := frame.iat[-1, n], str) and plain(cell).rstrip(":") in _TOTALS:
            return bool((frame.iloc[:, n] == cell).sum() == 1)
    return False


def _head(path: Path) -> tuple[str, list[str]]:
    """Return a file's encoding, and its first lines."""
    from charset_normalizer import from_bytes

    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if len(head) == _HEAD_BYTES and b"\0" not in head:
        head = head.rpartition(b"\n")[0]  # A character may have been cut in two.
    readings = from_bytes(head, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=math.inf)
    text = next((each for each in readings if each.encoding == "utf_8"), readings.best())
    if text is None or not str(text).strip():
        raise ValueError("it is empty, or is not text.")
    return text.encoding, str(text).replace("\r\n", "\n").replace("\r", "\n").split("\n")


def _header(lines: list[str], options: Options) -> tuple[int, str, list[str]]:
    """Return the number of lines above the header, the delimiter, and the header's cells.

    The header is the first line that has most of the wanted columns or, failing that, the most cells.
    """
    chosen = [name for each in options.parts.values() for name in names_in(each) or ()]
    wanted = {plain(name) for name in chosen} | {name for names in NAMES.values() for name in names}

    def readings() -> Iterator[tuple[int, str, list[str]]]:
        for above, line in enumerate(lines[:_TITLE_ROWS]):
            for delimiter in _DELIMITERS:
                yield (
                    above,
                    delimiter,
                    next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []),
                )

    return max(readings(), key=lambda x: (len(wanted & {plain(cell) for cell in x[2]}), len(x[2])))
