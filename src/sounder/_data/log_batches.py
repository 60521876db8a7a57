"""A log's episodes as batches, which is the form in which a replay buffer and the normalisers take steps."""

import numpy as np

from sounder import returns
from sounder._data.batch import Batch, batch_fields
from sounder._data.episodes import Episodes, within_bounds
from sounder._specs import feedback
from sounder._specs.interface import Interface
from sounder._workers.block import Block
from sounder.errors import ConfigError


def batch_of(
    episodes: Episodes, interface: Interface, feedback_width: int, state: int, gamma: float
) -> Batch:
    """Return the episodes end to end in one column. A reward is NaN if it, or what followed it, is unknown.

    `gamma` discounts the running sums that scale rewards.
    """
    steps, width = episodes.features.shape
    batch = Batch(
        interface, Block(batch_fields(interface, feedback_width, state, steps, 1, every_final=True))
    )
    lasts = episodes.lengths.cumsum() - 1
    final_pixels, final_masks = batch.block["final_pixels"], batch.block["final_masks"]
    batch.valid[:] = batch.masks[:] = final_masks[:] = batch.starts[0] = batch.starts[lasts + 1] = True
    batch.features[:-1, 0, :width], batch.final_features[lasts, 0, :width] = (
        episodes.features,
        episodes.final_features,
    )
    batch.pixels[:-1, 0], final_pixels[lasts, 0] = episodes.pixels, episodes.final_pixels
    if episodes.masks is not None:
        batch.masks[:-1, 0], final_masks[lasts, 0] = episodes.masks, episodes.final_masks
    if interface.actions.picks:
        batch.masks[:] &= interface.actions.present(batch.features)
        final_masks &= interface.actions.present(batch.final_features)
    batch.actions[:, 0], batch.rewards[:, 0] = (
        within_bounds(episodes.actions, interface.actions),
        episodes.rewards,
    )
    batch.terminated[lasts, 0] = episodes.terminated
    batch.discounted[:] = _sums_so_far(np.nan_to_num(batch.rewards), batch.starts[:-1], gamma)
    if feedback_width:
        _add_feedback(batch, feedback_width, episodes.lengths)
    batch.rewards[lasts[~(episodes.terminated | episodes.final_known)]] = np.nan
    return batch


def _sums_so_far(rewards: np.ndarray, starts: np.ndarray, gamma: float) -> np.ndarray:
    """Return each step's reward plus the discounted ones before it in its episode: returns, with time reversed."""
    nothing = np.zeros_like(rewards)
    return returns.n_step(rewards[::-1], nothing, starts[::-1], nothing > 0, gamma=gamma)[::-1]


def _add_feedback(batch: Batch, width: int, lengths: np.ndarray) -> None:
    if np.isnan(batch.rewards).any():
        raise ConfigError("The log has no rewards, and feedback=True shows them to the network.")
    before, after = np.zeros((2, batch.steps, width), np.float32)
    before[:, feedback.STEP_COUNT] = np.arange(batch.steps) - np.repeat(lengths.cumsum() - lengths, lengths)
    feedback.advance(batch.interface.actions, before, batch.actions[:, 0], after)
    after[:, feedback.REWARD] = batch.rewards[:, 0]
    batch.final_features[:, 0, -width:] = after
    batch.features[1:, 0, -width:] = np.where(batch.starts[1:], 0, after)
