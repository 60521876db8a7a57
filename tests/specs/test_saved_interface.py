"""An interface reads back as it was saved, by whichever release."""

import dataclasses
import json

import numpy as np
import pytest
from gymnasium.spaces import Box

from sounder._specs import structure
from sounder._specs.interface import Interface


@pytest.mark.parametrize(
    ("high", "recorded", "spanned"),
    [
        (4.0, {}, [0, 4]),
        (4e9, {}, [0, 2]),  # At first, a bound beyond 1e9 meant "none".
        (4e9, {"revision": 0}, [0, 2]),
        (4e9, {"revision": 1}, [0, 4e9]),
    ],
)
def test_an_older_agent_keeps_the_scale_of_its_actions_when_it_is_saved_again(high, recorded, spanned):
    space = structure.describe(Box(0, high, (1,)))
    interface = Interface.from_saved({"observation_space": space, "action_space": space, **recorded})
    again = Interface.from_saved(json.loads(json.dumps(dataclasses.asdict(interface))))
    for each in (interface, again):
        assert each.actions.env_actions(np.float32([[-1], [1]])).ravel().tolist() == spanned
        assert (each.action_scales is None) == (spanned[1] == high)
