"""The replay buffer that a run has left in its folder."""

import contextlib
from pathlib import Path

import numpy as np

from sounder._data import ragged
from sounder._data.frames import Piece
from sounder._data.replay import Replay, rows_from_file
from sounder._data.replay_kernels import START, STEP
from sounder._data.trajectories import AT_ONCE, Leaves, Trajectories, joined
from sounder._runs.folder import RunFolder
from sounder._runs.replay_log import ReplayLog
from sounder._specs import structure
from sounder._specs.interface import Interface
from sounder._workers.machine import usable_memory
from sounder.errors import CheckpointError, ConfigError


def read(path: Path) -> tuple[Trajectories, Interface]:
    """Return the steps that the buffer held at the latest checkpoint. `path` is the run's folder or its `replay`."""
    run = RunFolder(path.parent if path.name == "replay" and not RunFolder(path).holds_run() else path)
    if "teacher" in run.config()["code"]:
        raise ConfigError(
            f"{run.path} is a run of imitate, whose buffer does not hold the actions that were taken."
        )
    state = run.read_checkpoint("latest", usable_memory()).state
    if "policies" in state:
        raise ConfigError(f"{run.path} is the run of a game, and a Dataset holds the steps of one agent.")
    if "end" not in (saved := state.get("run", {}).get("algorithm") or {}):
        raise ConfigError(
            f"{run.path} has no replay buffer, which only algorithms such as SAC, TD3 and DQN keep. To log what its "
            "agent does, use sounder.record."
        )
    try:
        interface = Interface.from_saved(state["agent"]["interface"])
        pieces, first, end = (
            [Piece(*x) for x in saved["pieces"]],
            int(saved["needed_from"][-1]),
            int(saved["end"]),
        )
        replay = _restored(run.path / "replay", interface, pieces, first, end)
    except (LookupError, TypeError, ValueError) as error:
        raise CheckpointError(f"The replay buffer of {run.path} is damaged: {error!r}.") from error
    steps, firsts = _in_order(replay)
    if not len(steps):
        raise CheckpointError(f"{run.path / 'replay'} holds no step.")
    cuts = firsts[np.flatnonzero(np.diff(firsts // AT_ONCE)) + 1]
    chunks = zip(np.split(steps, cuts), np.split(np.isin(np.arange(len(steps)), firsts), cuts), strict=True)
    return joined([_trajectories(replay, interface, *chunk) for chunk in chunks]), interface


def _restored(folder: Path, interface: Interface, pieces: list[Piece], first: int, end: int) -> Replay:
    replay = Replay(interface, 0, pieces, max(1, end - first))
    with contextlib.closing(ReplayLog(folder)) as log:
        for start, file in log.read(first, end, usable_memory()):
            rows = rows_from_file(*file, pieces, interface, {})
            replay.extend(start, rows | {"states": rows["states"][:, :0]})
    replay.oldest = max(replay.oldest, first)
    return replay


def _in_order(replay: Replay) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of all whole steps, one episode after another, and where in that list each begins."""
    positions = np.arange(replay.oldest, replay.written)
    earliest = previous = replay["previous", positions]
    for _ in range(max(piece.frames for piece in replay.pieces) - 1):
        earliest = np.where(earliest >= replay.oldest, replay["older", earliest][:, 0], earliest)
    is_step = (replay["kind", positions] == STEP) & (earliest >= replay.oldest)
    origin = np.where(is_step, previous, positions) - replay.oldest
    while not np.array_equal(origin, further := origin[origin]):
        origin = further
    order = np.argsort(origin[is_step], kind="stable")
    return positions[is_step][order], np.flatnonzero(np.diff(origin[is_step][order], prepend=-1))


def _trajectories(
    replay: Replay, interface: Interface, steps: np.ndarray, is_first: np.ndarray
) -> Trajectories:
    before, firsts = replay["previous", steps], np.flatnonzero(is_first)
    lasts = steps[np.append(firsts[1:], len(steps)) - 1]
    layout, actions = interface.actions, replay["actions", steps]
    observations, masks = _observed(replay, interface, before)
    finals, final_masks = _observed(replay, interface, lasts)
    lengths, begins = np.diff(firsts, append=len(steps)), replay["kind", before[firsts]] == START
    return Trajectories(
        observations=observations,
        actions=structure.flattened(layout.space, layout.batched(actions, layout.env_actions(actions))),
        rewards=replay["rewards", steps],
        masks=masks,
        lengths=lengths,
        finals=finals,
        final_masks=final_masks,
        final_known=np.ones(len(firsts), bool),
        terminated=replay["terminated", lasts],
        opens=np.ones(len(firsts), bool),
        begins=begins,
        times=np.where(begins, 0, -1),
        spans=lengths,
    )


def _observed(
    replay: Replay, interface: Interface, positions: np.ndarray
) -> tuple[Leaves, np.ndarray | None]:
    layout = interface.observations
    width = max([0, *(piece.stop for piece in replay.pieces if piece.table == "features")])
    tables: dict[str, np.ndarray] = {
        "features": np.zeros((len(positions), width), np.float32),
        "pixels": np.zeros((len(positions), layout.pixels), np.uint8),
        "masks": np.zeros((len(positions), interface.actions.logits if interface.masks else 0), bool),
    }
    replay.read(positions, tables)
    leaves = ragged.leaves_of(layout.space, layout.read(tables["features"], tables["pixels"]))
    return leaves, tables["masks"] if interface.masks else None
