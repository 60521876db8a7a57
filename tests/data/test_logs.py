"""The same steps give the same episodes, however they are kept."""

from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from sounder import ConfigError
from sounder._data.dataset import as_dataset
from sounder._data.episodes import within_bounds
from sounder._envs.base import describe

PLAIN = describe(Box(-99, 99, (2,)), Discrete(3), {})
MASKED = describe(Box(-99, 99, (2,)), Discrete(3), {"info": True})
# Two episodes: the first terminates after three steps, and the second is cut short after two.
SEEN = np.float32([[0, 1], [1, 2], [2, 3], [10, 11], [11, 12]])
NEXT = SEEN + 1
ACTIONS, REWARDS = np.array([0, 1, 2, 1, 0]), np.arange(5.0)
ENDS, CUTS = np.arange(5) == 2, np.arange(5) == 4
FLAT = {"observations": SEEN, "actions": ACTIONS, "rewards": REWARDS}
COLUMNS = {" Obs_1": SEEN[:, 1], "obs_0": SEEN[:, 0], "Action": ACTIONS, "reward": REWARDS}


class Frame:
    """As a data frame behaves: it iterates over its column labels, and a column is indexed by row labels."""

    def __init__(self, columns):
        self.columns = columns

    def __iter__(self):
        return iter(self.columns)

    def __getitem__(self, key):
        return SimpleNamespace(to_numpy=lambda: np.asarray(self.columns[key]))

    def to_numpy(self):
        return np.column_stack(list(self.columns.values()))


def read_episodes(log, interface):
    """Return each episode with the observation and the mask that followed its last step."""
    data = as_dataset(log, interface.observations.space, interface.actions.space, demonstrations=True)
    (read,) = data._encoded(interface)
    return [
        SimpleNamespace(
            features=np.vstack([read.features[own], read.final_features[n]]),
            pixels=np.vstack([read.pixels[own], read.final_pixels[n]]),
            masks=None if read.masks is None else np.vstack([read.masks[own], read.final_masks[n]]),
            actions=read.actions[own],
            rewards=read.rewards[own],
            terminated=read.terminated[n],
            final_known=read.final_known[n],
        )
        for n, own in enumerate(np.split(np.arange(len(data)), read.lengths.cumsum()[:-1]))
    ]


def rows(log, order):
    return {name: part[order] for name, part in log.items()}


WITHOUT_FINALS = {
    "flat": FLAT | {"terminations": ENDS},
    "in a list": [FLAT | {"terminals": ENDS * 1.0, "timeouts": CUTS}],
    "dones": FLAT | {"dones": ENDS | CUTS},
    "starts": FLAT | {"episode_starts": np.isin(range(5), (0, 3))},
    "interleaved": rows(FLAT | {"episode": np.array([*"aaabb"])}, [0, 3, 1, 4, 2]),
    "a dict for each step": [rows(FLAT | {"done": ENDS}, step) for step in range(5)],
    "lists of such dicts": [[rows(FLAT, step) for step in steps] for steps in ((0, 1, 2), (3, 4))],
    "printed arrays": FLAT | {"dones": ENDS, "observations": list(map(str, SEEN))},
    "printed lists": FLAT | {"dones": ENDS, "observations": list(map(str, SEEN.tolist()))},
    "a table": Frame(COLUMNS | {"done": ENDS}),
    "a table for each": [Frame(rows(COLUMNS, own)) for own in (slice(3), slice(3, 5))],
    "tables as parts": FLAT
    | {"observations": Frame(dict(enumerate(SEEN.T))), "actions": Frame({2: ACTIONS}), "terminated": ENDS},
    "attributes": SimpleNamespace(obs=SEEN, acts=ACTIONS, rews=REWARDS, terminations=ENDS),
}
WITH_FINALS = {
    "successors": FLAT | {"next_observations": NEXT, "terminals": ENDS},
    "among the rest": FLAT
    | {"observations": np.insert(SEEN, [3, 5], NEXT[[2, 4]], 0), "dones": ENDS | CUTS, "truncations": CUTS},
}


@pytest.mark.parametrize("form", [*WITHOUT_FINALS, *WITH_FINALS])
def test_a_log_is_split_where_its_episodes_end(form):
    first, second = read_episodes((WITHOUT_FINALS | WITH_FINALS)[form], PLAIN)
    for episode, own in ((first, slice(3)), (second, slice(3, 5))):
        np.testing.assert_array_equal(episode.features[:-1], SEEN[own])
        np.testing.assert_array_equal(episode.actions[:, 0], ACTIONS[own])
        np.testing.assert_array_equal(episode.rewards, REWARDS[own])
    assert (second.terminated, second.final_known) == (False, form in WITH_FINALS)
    if form in WITH_FINALS:
        assert (first.terminated, second.features[-1].tolist()) == (True, [12, 13])


def test_successors_show_an_end_that_has_no_flag():
    assert [len(each.actions) for each in read_episodes(FLAT | {"next_obs": NEXT}, PLAIN)] == [3, 2]


def test_the_columns_of_a_table_are_the_keys_of_a_dict():
    interface = describe(Dict(heat=Box(0, 99, ()), flow=Box(0, 99, ())), Discrete(3), {})
    (episode,) = read_episodes(
        FLAT | {"observations": Frame({"heat": SEEN[:, 0], "flow": SEEN[:, 1]})}, interface
    )
    read = interface.observations.read(episode.features, episode.pixels)
    np.testing.assert_array_equal(read["heat"][:-1], SEEN[:, 0])


LEGAL = np.eye(3, dtype=np.int8)[[*ACTIONS, 2]]


@pytest.mark.parametrize(
    "masks",
    [
        {"action_masks": LEGAL[:-1]},
        {"infos": {"action_mask": LEGAL}, "observations": [*SEEN, NEXT[-1]]},
        {"infos": [{"action_mask": mask} for mask in LEGAL[:-1]]},
        {"infos": [{"action_mask": mask} for mask in LEGAL[1:]]},
    ],
    ids=["a part", "as Minari has them", "infos from before each step", "infos from after each step"],
)
def test_masks_go_with_the_observation_that_was_acted_on(masks):
    (episode,) = read_episodes(FLAT | masks, MASKED)
    np.testing.assert_array_equal(episode.masks[1:-1], LEGAL[1:-1])
    assert episode.masks[0, ACTIONS[0]]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"action_masks": LEGAL[1:]}, "at step 0, the action is one that its mask forbids"),
        ({"action_masks": LEGAL[:2]}, "2 action masks for 5 actions"),
        ({"terminations": [0, 1]}, "2 flags"),
        ({"terminations": ["maybe"] * 5}, "not a number"),
        ({"episode": [0, 0, np.nan, 1, 1]}, "at step 2, .* episode is not given"),
        ({"actions": [0, 1, 2, 3, 0]}, "at step 3, action"),
        ({"rewards": [0, np.nan, 0, 0, 0]}, "at step 1, `rewards` holds nan"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_place(change, words):
    with pytest.raises(ConfigError, match=words):
        read_episodes(FLAT | change, MASKED)


def test_actions_are_clipped_only_where_there_is_a_bound():
    layout = describe(
        Discrete(2), Box(np.float32([0, 3, -np.inf]), np.float32([400, np.inf, np.inf])), {}
    ).actions
    encoded = np.array([layout.encode(action) for action in ([900, 900, 900], [-9, -9, -9])])
    centre, half_range = layout.bounds[:2]
    assert (centre + half_range * within_bounds(encoded, layout)).tolist() == [[400, 900, 900], [0, 3, -9]]
