"""A mask is obeyed wherever it is offered."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Discrete, MultiDiscrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from toy_envs import Endless
from toy_training import batches_of, joined, train

import sounder
from sounder import EnvError, Vectorized

FORMS = {
    "list": lambda make: make,
    **{
        mode.value: lambda make, mode=mode: Vectorized(
            lambda n: SyncVectorEnv([make] * n, autoreset_mode=mode)
        )
        for mode in AutoresetMode
    },
    "wrapped": lambda make: Vectorized(lambda n: VectorWrapper(SyncVectorEnv([make] * n))),
    "infos as a list": lambda make: Vectorized(
        lambda n: gym.wrappers.vector.DictInfoToList(SyncVectorEnv([make] * n))
    ),
}
every_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


class Sometimes(Endless):
    """From step `first` of an episode, every other step allows only action 2. The others give no mask."""

    action_space = Discrete(3)

    def __init__(self, first):
        super().__init__()
        self.first = first

    def reset(self, **arguments):
        self.masked = False
        return super().reset(**arguments)

    def step(self, action):
        assert action == 2 or not self.masked, "a masked action was taken"
        observation, reward, *_ = super().step(action)
        self.masked = self.t >= self.first and self.t % 2 == self.first % 2
        info = {"action_mask": np.int8([0, 0, 1])} if self.masked else {}
        return observation, reward, self.t > self.first + 1 and action == 0, self.t > self.first + 6, info


@every_form
def test_a_mask_that_only_some_steps_give_is_obeyed(form):
    env, batches = form(lambda: Sometimes(3)), []
    agent = train(env, on_update=lambda update: batches.append(update.batch)).agent
    assert set(joined(batches, "actions").flat) == {0, 1, 2}
    assert min(sounder.evaluate(agent, env, deterministic=False).lengths) >= 5
    assert agent.act([0], mask=[0, 0, 1]) == 2
    assert (agent.probabilities([0]) > 0).all()


@every_form
def test_a_mask_that_comes_too_late_to_be_foreseen_is_named(form):
    with pytest.raises(EnvError, match=r"step 20\): it gave an 'action_mask' only now.*from reset too"):
        train(form(lambda: Sometimes(20)))


class Jobs(Endless):
    """It has a mask for each of its two or three jobs, and none once they are done."""

    allowed = np.array([[1, 0], [0, 1], [1, 0]], bool)

    def reset(self, **arguments):
        result = super().reset(**arguments)
        self.jobs = self.allowed[: self.np_random.integers(2, 4)]
        return result

    def action_masks(self):
        return self.jobs[self.t]

    def step(self, action):
        assert self.jobs[self.t, action], "a masked action was taken"
        return *super().step(action)[:2], self.t == len(self.jobs), False, {}


@every_form
def test_a_mask_is_not_asked_for_after_the_end(form):
    assert 2 < train(form(Jobs), "nstep-q").metrics[-1]["length_mean"] < 3


def test_an_environment_need_not_have_a_mask_at_a_time_limit():
    class Cut(Jobs):
        def step(self, action):
            observation, reward, over, _, info = super().step(action)
            return observation, reward, False, over, info

    assert np.isfinite(train(Cut, "nstep-q").agent.value([0], mask=[1, 1]))


def test_masks_from_several_places_all_hold():
    class Inner(Endless):
        action_space = Discrete(4)

        def reset(self, **arguments):
            return super().reset(**arguments)[0], {"action_mask": [0, 1, 1, 1]}

        def step(self, action):
            return *super().step(action)[:4], {"action_mask": [0, 1, 1, 1]}

    class Outer(gym.Wrapper):
        def action_masks(self):
            return [1, 1, 0, 1]

    class Whole(VectorWrapper):
        def action_masks(self):
            return np.tile([1, 1, 1, 0], (self.num_envs, 1))

    def taken(env):
        return set(joined(batches_of(env, steps=64), "actions").flat)

    assert taken(lambda: gym.Wrapper(Outer(Inner(3)))) == {1, 3}
    assert taken(Vectorized(lambda n: VectorWrapper(Whole(SyncVectorEnv([Inner] * n))))) == {1, 2}


class Fixed(Endless):
    action_space = MultiDiscrete([2, 3], start=[0, 4])

    def __init__(self, mask):
        super().__init__(3)
        self.action_masks = lambda: mask


@pytest.mark.parametrize("form", [FORMS["list"], FORMS["SameStep"]], ids=["list", "vector"])
def test_a_part_with_no_legal_option_takes_its_first_as_in_gymnasium(form):
    mask = np.int8([0, 1]), np.int8([0, 0, 0])
    expected, batches = Fixed.action_space.sample(mask).tolist(), []
    agent = train(form(lambda: Fixed(mask)), steps=64, on_update=lambda u: batches.append(u.batch)).agent
    assert joined(batches, "actions").reshape(-1, 2).tolist() == [expected] * 64
    assert agent.act([0], mask=mask).tolist() == expected
    with pytest.raises(EnvError, match="allows no action"):
        train(form(lambda: Fixed(np.zeros(5, np.int8))))


def test_a_mask_meant_to_be_added_to_logits_is_refused():
    with pytest.raises(EnvError, match="1 if it is legal"):
        train(lambda: Fixed(np.array([0, -np.inf, 0, 0, -np.inf])))
