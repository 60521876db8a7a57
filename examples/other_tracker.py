"""Send metrics to another tracker through `on_update`. Here the tracker is a SQLite table.

For Weights & Biases, `log` would be `wandb.log(metrics, step=step)`; for MLflow,
`mlflow.log_metrics(metrics, step=step)`.
"""

import argparse
import sqlite3

import sounder

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a short run")
parser.add_argument("--database", default=":memory:", help="a file to keep the table in")
arguments = parser.parse_args()
steps = 10_000 if arguments.quick else 100_000

database = sqlite3.connect(arguments.database)
database.execute("CREATE TABLE IF NOT EXISTS metrics (step INTEGER, name TEXT, value REAL)")


def log(metrics: dict[str, float], step: int) -> None:
    with database:
        database.executemany(
            "INSERT INTO metrics VALUES (?, ?, ?)", [(step, *item) for item in metrics.items()]
        )


due = 0


def on_update(update: sounder.Update) -> None:
    """It runs in this process, so it may hold a connection. Updates can come thousands to the second."""
    global due
    if update.steps >= due:
        due += steps // 10
        log({name: value for name, value in update.metrics.items() if value is not None}, update.steps)


sounder.train("CartPole-v1", "ppo", steps=steps, on_update=on_update, progress=False)

for step, value in database.execute("SELECT step, value FROM metrics WHERE name = 'return_mean'"):
    print(f"{step:>8,} steps: mean return {value:.1f}")
database.close()
