"""A tracker of your own is an object with `log(metrics, step)`. This one keeps a SQLite table."""

import argparse
import sqlite3

import sounder


class Table:
    def __init__(self, path: str) -> None:
        # `log` is called from a thread of its own, so that training never waits for it.
        self.database = sqlite3.connect(path, check_same_thread=False)
        self.database.execute("CREATE TABLE IF NOT EXISTS metrics (step INTEGER, name TEXT, value REAL)")

    def log(self, metrics: dict[str, float], step: int) -> None:
        with self.database:
            self.database.executemany(
                "INSERT INTO metrics VALUES (?, ?, ?)", [(step, *item) for item in metrics.items()]
            )


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a short run")
parser.add_argument("--database", default=":memory:", help="a file to keep the table in")
arguments = parser.parse_args()

table = Table(arguments.database)
sounder.train("CartPole-v1", steps=10_000 if arguments.quick else 100_000, track=table, progress=False)

for step, value in table.database.execute("SELECT step, value FROM metrics WHERE name = 'return_mean'"):
    print(f"{step:>8,} steps: mean return {value:.1f}")
table.database.close()
