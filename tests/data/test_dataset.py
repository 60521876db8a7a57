"""A dataset holds the same steps, however a log is laid out."""

import pickle
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import sounder
from sounder import CheckpointError, ConfigError, Dataset

NAMED = {"observations": ["heat", "mode"], "actions": ["valve"], "rewards": "profit", "episodes": "batch"}
LENGTHS = [5, 7, 4, 6]


def plant():
    """Four batches, of which the second and the third terminate. Each reward is its own row's heat."""
    rng, steps = np.random.default_rng(0), np.concatenate([np.arange(n) for n in LENGTHS])
    heat = np.round(rng.uniform(900, 1900, len(steps)) * 4) / 4
    return pd.DataFrame(
        {
            "batch": np.repeat(["b1", "b2", "b10", "b11"], LENGTHS),
            "time": pd.Timestamp("2024-03-13 23:58") + pd.to_timedelta(steps, "min"),
            "heat": heat,
            "mode": rng.choice(["day", "night"], len(steps)),
            "valve": rng.choice(["None", "half", "open"], len(steps)),
            "profit": heat,
            "terminated": np.isin(np.arange(len(steps)), [11, 15]),
        }
    )


FRAME = plant()


def encoded(data):
    (read,) = data._encoded(data._interface)
    return read


def changed(row, column, value):
    frame = FRAME.astype({column: object})
    frame.loc[row, column] = value
    return frame


def test_a_table_gives_its_episodes_and_spaces_and_a_summary():
    data = Dataset(FRAME, **NAMED)
    assert (len(data), data.episodes, data.lengths.tolist()) == (22, 4, LENGTHS)
    assert data.returns.tolist() == FRAME.groupby("batch", sort=False).profit.sum().tolist()
    assert data.observation_space == Dict(heat=Box(-np.inf, np.inf, ()), mode=Discrete(2))
    assert data.actions.tolist() == FRAME.valve.map({"half": 0, "None": 1, "open": 2}).tolist()
    read = encoded(data)
    assert (
        read.features.tolist() == np.c_[FRAME.heat, FRAME["mode"] == "day", FRAME["mode"] == "night"].tolist()
    )
    assert (read.terminated.tolist(), read.final_known.any()) == ([False, True, True, False], False)
    for words in ("22 steps in 4 episodes", "2 terminated, 2 cut short", "valve (0 half, 1 None, 2 open)"):
        assert words in str(data)


def with_commas(frame):
    def written(number):
        return f"{number:,.2f}".translate(str.maketrans(".,", ",."))

    return frame.assign(heat=frame.heat.map(written), profit=frame.profit.map(lambda x: f"{written(x)} €"))


LAYOUTS = {
    "shuffled": lambda x: x.sample(frac=1, random_state=0),
    "newest first": lambda x: x[::-1],
    "interleaved, with no clock": lambda x: x.sort_values("time", kind="stable").drop(columns="time"),
    "a counter for a clock": lambda x: x.assign(Step=x.time.dt.minute.add(2) % 60).drop(columns="time")[::-1],
    "times of day, past midnight": lambda x: x.assign(time=x.time.dt.strftime("%H:%M")),
    "a date and a time": lambda x: x.assign(date=x.time.dt.strftime("%d.%m.%Y"), time=x.time.dt.time)[::-1],
    "month first": lambda x: x.assign(time=x.time.dt.strftime("%m/%d/%Y %H:%M"))[::-1],
    "dates under any name": lambda x: x.assign(logged=x.time.astype(str)).drop(columns="time")[::-1],
    "a unit in the name": lambda x: x.assign(**{"Time (s)": x.index * 0.5}).drop(columns="time")[::-1],
    "an index": lambda x: x[::-1].set_index(["batch", "time"]),
    "other columns": lambda x: (
        x[x.columns[::-1]].rename(columns=lambda name: f" {name.upper()}").assign(note=None)
    ),
    "other spellings": lambda x: x.assign(mode=x["mode"].mask(x.index % 5 == 0, x["mode"].str.upper() + " ")),
    "a full stop": lambda x: changed(3, "valve", f"{x.valve[3]}."),
    "totals": lambda x: pd.concat([x, pd.DataFrame([{"batch": "Total", "profit": x.profit.sum()}])]),
    "words for flags": lambda x: x.assign(terminated=x.terminated.map({True: "Yes", False: None})),
    "decimal commas": with_commas,
    "nullable types": lambda x: x.convert_dtypes(),
    "empty rows": lambda x: x.reindex(np.arange(0, 22, 0.5)),
    "a table for each": lambda x: [own for _, own in x.groupby("batch", sort=False)],
    "a dict for each step": lambda x: x.to_dict("records"),
    "a dict of lists": lambda x: x.to_dict("list"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_same_steps_come_from_any_layout(layout):
    data, clean = Dataset(LAYOUTS[layout](FRAME), **NAMED), Dataset(FRAME, **NAMED)
    assert (data._digest(), data._interface.columns) == (clean._digest(), clean._interface.columns)


FILES = {
    "plain.csv": lambda path: FRAME.to_csv(path),
    "german.csv": lambda path: FRAME.assign(é=1).to_csv(path, sep=";", decimal=",", encoding="cp1252"),
    "thousands.csv": lambda path: with_commas(FRAME).to_csv(
        path, encoding="utf-8-sig", lineterminator="\r\n"
    ),
    "excel.txt": lambda path: FRAME.to_csv(path, sep="\t", encoding="utf-16"),
    "titled.csv": lambda path: path.write_text(f"Plant 2, March\n\n{FRAME.to_csv(index=False)}\n,,,,,,\n"),
    "packed.csv.gz": lambda path: FRAME.to_csv(path),
    "log.parquet": lambda path: FRAME[::-1].to_parquet(path),
}


@pytest.mark.parametrize("name", FILES)
def test_and_from_any_file(name, tmp_path):
    FILES[name](tmp_path / name)
    assert Dataset(tmp_path / name, **NAMED)._digest() == Dataset(FRAME, **NAMED)._digest()


def test_utf_8_is_not_taken_for_a_code_page(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("obs,action\n" + "−2.42,Öl\n−1211.47,day\n" * 20, encoding="utf-8")
    assert Dataset(path).observations[:2].ravel().tolist() == pytest.approx([-2.42, -1211.47])


def test_no_step_is_paired_across_a_gap_in_time_or_a_row_that_is_left_out():
    for data in (
        Dataset(FRAME.drop(index=8), **NAMED),
        Dataset(changed(8, "heat", ""), **NAMED, skip_empty=True),
    ):
        read = encoded(data)
        assert (read.lengths.tolist(), data.lengths.tolist()) == ([5, 3, 3, 4, 6], [5, 6, 4, 6])
        assert (read.begins.tolist(), read.terminated.tolist()) == ([1, 1, 0, 1, 1], [0, 0, 1, 1, 0])
        assert "1 gap" in str(data)
    assert Dataset(FRAME.drop(index=8), **NAMED, max_gap=pd.Timedelta("2min"))._pieces == 4


def test_a_weekend_is_no_gap_and_a_clock_that_starts_again_begins_an_episode():
    log = pd.DataFrame({"obs": np.arange(12.0), "action": 0})
    assert Dataset(log.assign(date=pd.bdate_range("2024-01-01", periods=12)))._pieces == 1
    assert Dataset(log.assign(step=[*range(5), *range(7)])).lengths.tolist() == [5, 7]
    for name, values in {"t": [20.5, 21, 19, 25, 22, 20] * 2, "hour": np.arange(18, 30) % 24}.items():
        assert Dataset(log.assign(**{name: values})).observations.tolist() == list(range(12))


def test_a_reward_that_is_logged_with_the_next_observation_goes_to_its_own_action():
    rewards = FRAME.groupby("batch").profit.shift()
    last = ~FRAME.batch.duplicated(keep="last")
    for frame, told in (
        (FRAME.assign(profit=rewards), None),
        (FRAME.assign(profit=rewards.fillna(0), valve=FRAME.valve.mask(last)), None),
        (FRAME.assign(profit=rewards.fillna(0)), True),
        (FRAME.assign(profit=FRAME.profit.mask(last), valve=FRAME.valve.mask(last)), None),
    ):
        read = encoded(Dataset(frame.sample(frac=1, random_state=1), **NAMED, reward_first=told))
        assert read.rewards.tolist() == read.features[:, 0].tolist() == FRAME.heat[~last].tolist()
        assert read.final_features[:, 0].tolist() == FRAME.heat[last].tolist()
        assert (read.final_known.all(), read.terminated.tolist()) == (True, [False, True, True, False])
    with pytest.raises(ConfigError, match="is 0 in the first row of every episode"):
        Dataset(FRAME.assign(profit=rewards.fillna(0)), **NAMED)


def test_a_flag_that_does_not_say_why_an_episode_ended_is_a_time_limit_only_for_the_longest():
    log = {"obs": np.arange(8.0), "actions": np.zeros(8, int), "done": np.isin(range(8), [2, 4, 7])}
    assert encoded(Dataset(log)).terminated.tolist() == [False, True, False]
    assert encoded(Dataset(log, terminations="done")).terminated.all()
    assert encoded(Dataset(FRAME, **NAMED, terminations=True)).terminated.all()


@pytest.mark.parametrize(
    ("frame", "arguments", "words"),
    [
        (changed(7, "heat", None), {}, "row 7, column 'heat' is empty"),
        (changed(7, "valve", " ")[::-1], {}, "row 7, column 'valve' is empty"),
        (changed(4, "valve", None), {}, "row 4, column 'valve' is empty"),
        (changed(7, "profit", "n/a"), {}, "row 7, column 'profit' is empty"),
        (changed(7, "heat", "ERR"), {}, "row 7, column 'heat' is 'ERR', which is not a number"),
        (changed(7, "heat", "1,234"), {}, "row 7, heat is '1,234', whose comma"),
        (changed(7, "batch", None), {}, "row 7, column 'batch' is empty"),
        (changed(7, "time", FRAME.time[6]), {}, "row 7, column 'time' has the same time as at row 6"),
        (FRAME.assign(heat=FRAME.heat.map("{} K".format)), {}, "row 0, column 'heat' .* different texts"),
        (FRAME.assign(time=[f"{n % 11 + 1}/2/2024" for n in range(22)]), {}, "day first or the month"),
        (FRAME.sort_values("time"), {"episodes": None}, "same time as at row .* episodes="),
        (FRAME, {"rewards": "proft"}, "no column 'proft'. Did you mean 'profit'"),
        (FRAME, {"actions": None}, r"Name its columns with actions=\[...\]"),
        (
            FRAME,
            {"categories": {"valve": ["half", "open"]}},
            r"row \d+, column 'valve' is 'None', which is not",
        ),
        (FRAME, {"categories": {"vlave": ["half"]}}, "names 'vlave', which is no column"),
        (FRAME, {"action_space": Discrete(4)}, "does not have the 4 options"),
        (FRAME, {"observation_space": Box(0, 1, (3,))}, "heat, mode do not fit"),
        (changed(7, "heat", 9)[::-1], {"actions": "heat", "action_space": Discrete(9)}, "row 0, action is"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_row_and_column(frame, arguments, words):
    with pytest.raises(ConfigError, match=words):
        Dataset(frame, **NAMED | arguments)


def test_the_rows_of_a_file_are_numbered_as_a_spreadsheet_numbers_them(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("Plant 2\n\nobs,action\n1.5,0\n\n,1\n")
    with pytest.raises(ConfigError, match=r"log\.csv, at row 6, column 'obs' is empty"):
        Dataset(path)
    path.write_text("obs,action\n1.5,0\n2,5,1\n")
    with pytest.raises(ConfigError, match="row 3 has more cells"):
        Dataset(path)


@pytest.mark.parametrize(
    ("actions", "space"),
    [
        ({"gear": [1.0, 3.0, 2.0]}, Discrete(3, start=1)),
        ({"order": [0, 50, 100]}, Box(0, 100, (1,), np.int64)),
        ({"a": [0.5, 1, 2], "b": [-1, 0, 0.5]}, Box(np.float32([0.5, -1]), np.float32([2, 0.5]))),
        ({"on": [True, False, True], "way": [*"lrr"]}, MultiDiscrete([2, 2])),
        ({"way": [*"lrr"], "a": [0.5, 1, 2]}, Dict(way=Discrete(2), a=Box(0.5, 2, ()))),
    ],
)
def test_the_action_space_comes_from_the_columns(actions, space):
    assert Dataset(pd.DataFrame({"obs": 0.5, **actions}), actions=[*actions]).action_space == space


def test_columns_and_categories_are_matched_by_name_with_those_of_an_agent():
    order = {"valve": ["open", "half", "None"], "mode": ["night", "day", "holiday"]}
    wanted = Dataset(FRAME, **NAMED | {"observations": ["mode", "heat"]}, categories=order)
    (read,) = Dataset(FRAME, **NAMED)._encoded(wanted._interface)
    assert read.features.tolist() == encoded(wanted).features.tolist()
    assert read.actions.tolist() == encoded(wanted).actions.tolist()
    with pytest.raises(ConfigError, match="mode is 'dusk', which is not among"):
        list(Dataset(changed(3, "mode", "dusk"), **NAMED)._encoded(wanted._interface))
    with pytest.warns(UserWarning, match="alphabetical order: valve .1 half, 2 None, 3 open"):
        assert Dataset(FRAME, **NAMED, action_space=Discrete(3, start=1)).actions.min() == 1


def test_masks_may_be_columns():
    log = pd.DataFrame({"obs": [0.5, 1.5], "action": [1, 0], "a": [0, 1], "b": ["yes", "no"], "c": True})
    data = Dataset(log, masks=["a", "b", "c"])
    assert (data.action_space, encoded(data).masks.tolist()) == (Discrete(3), [[0, 1, 1], [1, 0, 1]])


def test_flat_arrays_are_not_copied_and_a_minari_dataset_has_its_own_spaces():
    seen, actions = np.float32(np.arange(12)).reshape(6, 2), np.float32(np.arange(6))[:, None] / 9
    flat = {
        "observations": seen[:-1],
        "next_observations": seen[1:],
        "actions": actions[:-1],
        "rewards": np.ones(5),
    }
    data = Dataset(flat | {"terminals": np.zeros(5), "timeouts": np.arange(5) == 4})
    assert np.shares_memory(data.observations, seen)

    class Minari:
        observation_space, action_space = Box(0, 99, (2,)), Box(-1, 1, (1,))

        def __iter__(self):
            yield SimpleNamespace(observations=seen, actions=actions[:-1], rewards=np.ones(5), infos={})

    assert (Dataset(Minari())._digest(), Dataset(Minari()).action_space) == (data._digest(), Box(-1, 1, (1,)))


def test_a_dataset_is_saved_pickled_and_joined_with_others(tmp_path):
    data = Dataset(FRAME, **NAMED)
    path = data.save(tmp_path / "logs" / "plant")
    for again in (Dataset(path), Dataset(data), pickle.loads(pickle.dumps(data))):
        assert (again._digest(), str(again)) == (data._digest(), str(data))
    assert Dataset([data, path]).returns.tolist() == 2 * data.returns.tolist()
    path.write_bytes(path.read_bytes()[:-1] + b"\x07")
    with pytest.raises(CheckpointError, match="damaged"):
        Dataset(path)
    np.savez(tmp_path / "code.npz", observations=np.array([print]), actions=[0])
    with pytest.raises(ConfigError, match="cannot be read as plain arrays"):
        Dataset(tmp_path / "code.npz")


def test_a_replay_buffer_that_has_wrapped_gives_whole_steps_in_order(tmp_path):
    algo = sounder.DQN(replay_size=300, warmup=10_000)
    sounder.train("CartPole-v1", algo, steps=500, envs=3, workers=1, out=tmp_path, progress=False)
    read = encoded(data := Dataset(tmp_path / "replay"))
    after = np.roll(read.features, -1, axis=0)
    after[read.lengths.cumsum() - 1] = read.final_features
    np.testing.assert_allclose(after[:, 0], read.features[:, 0] + 0.02 * read.features[:, 1], atol=1e-6)
    assert ((after[:, 1] > read.features[:, 1]) == data.actions).all()
    assert (read.terminated == (np.abs(read.final_features[:, 2]) > np.pi / 15)).all()
    assert 270 < len(data) < 300
    firsts = read.features[read.lengths.cumsum() - read.lengths]
    assert (read.begins == (np.abs(firsts).max(1) <= 0.05)).all()
    assert not read.begins.all()
