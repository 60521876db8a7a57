"""How long do ten million logged steps take to load, and in how much memory? python -m benchmarks.datasets.

A step has 8 sensors, 2 actions and a reward. Each source is read in a fresh process, and memory is the peak beyond what
that process held before.
"""

import resource
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import sounder
from benchmarks import harness

_STEPS, _EPISODE, _SENSORS = 10_000_000, 1000, 8
_COLUMNS: dict[str, Any] = {
    "observations": [f"sensor {n}" for n in range(_SENSORS)],
    "actions": ["valve", "pump"],
    "rewards": "profit",
    "episodes": "batch",
}
_FORMS = ("arrays", "data frame", "interleaved data frame", "saved dataset", "parquet", "csv")


def _arrays() -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    shapes = {"observations": (_STEPS, _SENSORS), "actions": (_STEPS, 2), "rewards": (_STEPS,)}
    timeouts = np.zeros(_STEPS, bool)
    timeouts[_EPISODE - 1 :: _EPISODE] = True
    return {name: rng.random(shape, np.float32) for name, shape in shapes.items()} | {"timeouts": timeouts}


def _frame(interleaved: bool = False) -> Any:
    import pandas

    rng, rows = np.random.default_rng(0), np.arange(_STEPS, dtype=np.int32)
    names = [*_COLUMNS["observations"], *_COLUMNS["actions"], "profit"]
    batches = rows % (_STEPS // _EPISODE) if interleaved else rows // _EPISODE
    return pandas.DataFrame(
        {name: rng.random(_STEPS, np.float32) for name in names} | {"batch": batches}, copy=False
    )


def write(folder: str) -> None:
    import pyarrow.csv

    _frame().to_parquet(Path(folder, "log.parquet"))
    pyarrow.csv.write_csv(pyarrow.Table.from_pandas(_frame()), Path(folder, "log.csv"))
    sounder.Dataset(_arrays()).save(Path(folder, "log.saved dataset"))


def load(form: str, folder: str) -> dict[str, float]:
    """Return the processor's seconds, and the most memory that was in use beyond what the source itself takes."""
    source: Any = Path(folder, f"log.{form}")
    if not source.exists():
        source = _arrays() if form == "arrays" else _frame(form.startswith("interleaved"))
    read, columns = sounder.Dataset, {} if form in ("arrays", "saved dataset") else _COLUMNS
    before, started = psutil.Process().memory_info().rss, time.process_time()
    data = read(source, **columns)
    seconds, peak = time.process_time() - started, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    assert (len(data), data.episodes) == (_STEPS, _STEPS // _EPISODE)
    size = sum(part.nbytes for part in (data.observations, data.actions, data.rewards))
    return {"seconds": round(seconds, 1), "mb": round(size / 1e6), "further_mb": round((peak - before) / 1e6)}


def table() -> str:
    rows = [
        [form, x["seconds"], f"{x['mb']:,}", f"{x['further_mb']:,}"]
        for form, x in harness.load("datasets").items()
    ]
    return harness.table(
        ["source", "processor seconds", "the steps' size, MB", "peak further memory, MB"], rows
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        harness.call("benchmarks.datasets:write", {"folder": folder})
        for form in _FORMS:
            harness.save(
                "datasets", form, harness.call("benchmarks.datasets:load", {"form": form, "folder": folder})
            )
    print(table())


if __name__ == "__main__":
    main()
