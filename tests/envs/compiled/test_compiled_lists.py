"""Lists in a `CompiledEnv`, which are the same compiled as in Python."""

import numpy as np
import pytest
from gymnasium import spaces
from toy_compiled import Queues, as_python
from toy_training import batches_of, pinned, train

import sounder
from sounder import ConfigError, EnvError
from sounder.tasks import JobShop, Salesman

pytestmark = pytest.mark.filterwarnings("ignore:.* is not compiled")
SMALL = sounder.Model(hidden=(8,), item_size=8, item_layers=1)


def test_in_python_it_gives_members_of_its_space_and_masks_as_long_as_the_list():
    env = Queues(max_steps=40)
    observation, info = env.reset(seed=0)
    assert (observation["jobs"][0]["due"].tolist(), observation["jobs"][0]["kind"]) == ([0.5, 0], -1)
    lengths = set()
    for _ in range(40):
        observation, *_, info = env.step(0)
        assert observation in env.observation_space
        assert len(observation["jobs"]) == len(info["action_mask"]) == env.jobs
        assert observation["tools"].tolist() == [1] * (env.jobs % 3)
        lengths.add(env.jobs)
    assert lengths == set(range(7))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "settings"), [(Queues, {}), (Salesman, {"cities": 7}), (JobShop, {"jobs": (3, 6), "machines": 3})]
)
def test_compiled_it_plays_as_in_python(env, settings):
    compiled, python = (
        batches_of(
            each,
            pinned("a2c", rollout=20),
            steps=1,
            env_kwargs=settings,
            envs=2,
            model=SMALL,
            compiled=required,
        )[0]
        for each, required in ((env, True), (as_python(env), None))
    )
    assert (compiled.terminated | compiled.truncated).any()
    for field in ("observations", "actions", "rewards", "truncated"):
        np.testing.assert_equal(getattr(compiled, field), getattr(python, field), field)


@pytest.mark.slow
def test_an_agent_with_less_or_more_room_plays_it():
    for most in (3, 30):
        agent = train(
            as_python(Queues), pinned("a2c"), 50, model=SMALL, env_kwargs={"room": most, "most": most}
        ).agent
        compiled, python = (sounder.evaluate(agent, env, episodes=8) for env in (Queues, as_python(Queues)))
        assert list(compiled.returns) == list(python.returns)


@pytest.mark.slow
def test_a_count_beyond_max_items_is_named():
    with pytest.raises(
        EnvError, match=r"out\['jobs'\].rows is asked for 7 items, but max_items allows 0 to 6"
    ):
        train(Queues, pinned("a2c"), 500, model=SMALL, env_kwargs={"most": 7}, compiled=True)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"max_items": None}, "`max_items` must say how many"),
        ({"max_items": {"jobs": 3}}, "one for each list's key"),
        ({"max_items": 10**6}, "the most that Sounder takes is 4,096"),
        ({"action_space": sounder.Pick()}, r"Write Pick\('jobs'\) or Pick\('tools'\)"),
        (
            {"observation_space": spaces.Graph(spaces.Discrete(2), None)},
            "A compiled observation space must be",
        ),
        (
            {"observe": lambda self, out: out["tools"][0]},
            r"Fill the array that `out\['tools'\].rows\(count\)`",
        ),
    ],
)
def test_a_mistake_in_the_class_is_named(members, message):
    with pytest.raises((ConfigError, TypeError), match=message):
        type("Mistaken", (Queues,), members)().reset()
