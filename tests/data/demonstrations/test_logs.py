"""Arrays in npz and HDF5 files: D4RL's keys, Stable Baselines' and imitation's layouts, and robomimic."""

import json
import os
import pickle
from pathlib import Path

import h5py
import numpy as np
import pytest
from gymnasium import spaces

from rl_lightning import DemonstrationError, EnvDataModule, Policy, Spaces, check
from tests.data.demonstrations.writing import episodes_of, table_of, windows, write_zarr

EXPERTS = Path(os.environ.get("RL_LIGHTNING_EXPERTS", "no such folder"))
ROWS = np.arange(7.0)
SEVEN = {"observations": ROWS[:, None], "actions": ROWS[:, None] / 10, "rewards": ROWS + 1}
SEVEN |= {"terminals": ROWS == 2, "timeouts": ROWS == 5}
FOLLOWING = np.array([1, 2, 20, 4, 5, 50, 60.0])[:, None]


def write(path="log.npz", **arrays):
    arrays = {name: values for name, values in (SEVEN | arrays).items() if values is not None}
    if path.endswith("npz"):
        np.savez(path, **arrays)
        return path
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


def spaces_of(path, trained=None, **arguments):
    return EnvDataModule(demonstrations=path, **arguments).demonstrations.spaces([], None, trained)


@pytest.mark.parametrize("path", ["log.npz", "log.hdf5"])
def test_seven_rows_make_three_episodes(path):
    columns = {"terminals": np.float32(ROWS == 2)[:, None], "rewards": ROWS[:, None] + 1, "infos/qpos": ROWS}
    imitated = episodes_of(write(path, **columns, **{"metadata/seed": 3}), None)
    assert [rewards for _, rewards, _ in imitated] == [[0] * 3, [0] * 3, [0]]
    assert episodes_of(path) == [([0, 1, 2, 2], [1, 2, 3], True), ([3, 4, 5], [4, 5], False)]
    assert len(table_of(path, windows())) == 5
    assert episodes_of(write(path, next_observations=FOLLOWING)) == [
        ([0, 1, 2, 20], [1, 2, 3], True),
        ([3, 4, 5, 50], [4, 5, 6], False),
        ([6, 60], [7], False),
    ]
    assert len(table_of(path, windows())) == 7


def test_a_terminal_wins_over_a_timeout():
    assert episodes_of(write(timeouts=ROWS == 2))[0] == ([0, 1, 2, 2], [1, 2, 3], True)


def test_without_timeouts_a_jump_or_the_limit_ends_an_episode():
    expected = episodes_of(write(next_observations=FOLLOWING))
    assert episodes_of(write(timeouts=None, next_observations=FOLLOWING)) == expected
    with pytest.raises(DemonstrationError, match=r"does not say where episodes ran out of time.*time_limit: 1000"):
        table_of(write(timeouts=None))
    assert episodes_of("log.npz", demo_columns={"time_limit": 3}) == episodes_of(write("whole.npz"))
    assert len(episodes_of("log.npz", demo_columns={"truncated": []})) == 2
    data = EnvDataModule("Pendulum-v1", env_kwargs={"max_episode_steps": 2}, demonstrations="log.npz")
    assert list(data.demonstrations.recording.lengths.values()) == [2, 1, 2, 2]


def test_other_names_and_no_action_among_the_observations():
    renamed = {"states": SEVEN["observations"], "next_states": FOLLOWING, "acts": ROWS, "rews": ROWS + 1}
    np.savez("other.npz", **renamed, terminals=ROWS == 2)
    assert episodes_of("other.npz") == episodes_of(write(next_observations=FOLLOWING))
    assert table_of("other.npz").spaces.names == ["observation"]


def test_an_ending_that_is_flagged_again_and_again_is_warned_of(caplog):
    table_of(write(terminals=ROWS >= 2))
    assert "4 episodes of one step among 5" in caplog.text


@pytest.mark.parametrize("path", ["log.npz", "log.hdf5"])
def test_images_and_their_final_frames(path):
    now, then = (np.uint8(each).reshape(7, 1, 1, 1) * np.ones((8, 8, 3), "B") for each in (ROWS, FOLLOWING))
    table = table_of(write(path, observations=now, next_observations=then), windows(), demo_cache_gb=0)
    batch = pickle.loads(pickle.dumps(table)).gather(table.anchors)
    assert batch["observation"][..., 0, 0, 0].tolist() == np.column_stack([ROWS, FOLLOWING]).tolist()


class Bomb:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_the_layouts_of_stable_baselines_and_imitation():
    """Neither tells a termination from a time limit. The longest episodes, being several, reached the limit."""
    steps = {"actions": np.arange(8)[:, None] % 2, "rewards": np.arange(8.0), "episode_returns": [3, 7, 18]}
    np.savez("gail.npz", obs=np.arange(8.0)[:, None], episode_starts=np.isin(range(8), (0, 3, 5)), **steps)
    assert episodes_of("gail.npz") == [
        ([0, 1, 2], [0, 1], False),
        ([3, 4, 4], [3, 4], True),
        ([5, 6, 7], [5, 6], False),
    ]
    steps = {"acts": np.arange(8) % 2, "rews": np.arange(8.0), "infos": np.array([Bomb()] * 8)}
    np.savez_compressed("rollouts.npz", obs=np.arange(11.0)[:, None], indices=[3, 5], terminal=[True] * 3, **steps)
    assert episodes_of("rollouts.npz") == [
        ([0, 1, 2, 3], [0, 1, 2], False),
        ([4, 5, 6], [3, 4], True),
        ([7, 8, 9, 10], [5, 6, 7], False),
    ]
    assert [ended for *_, ended in episodes_of("rollouts.npz", demo_columns={"terminated": True})] == [True] * 3
    assert "infos (it is pickled" in str(check(demonstrations="rollouts.npz"))
    with pytest.raises(DemonstrationError, match=r"Column observations of log\.npz cannot be used"):
        table_of(write(observations=np.array([Bomb()] * 7)))
    assert not Path("unpickled").exists()


@pytest.mark.skipif(not EXPERTS.exists(), reason="RL_LIGHTNING_EXPERTS does not name the experts' folder")
@pytest.mark.parametrize(
    ("name", "episodes", "mean", "terminated"),
    [
        ("gail/expert_cartpole", 100, 495.27, 1),
        ("gail/expert_pendulum", 100, -149.87, 0),
        ("imitation/cartpole_rollouts", 57, 473.05, 42),
        ("imitation/pendulum_rollouts", 56, -189.40, 0),
    ],
)
def test_real_experts(name, episodes, mean, terminated):
    table = table_of(EXPERTS / f"{name}.npz", windows())
    assert (len(table.episodes), table.columns["terminated"].sum()) == (episodes, terminated)
    # Stable Baselines keeps no final observation, so replay goes without each last reward.
    assert table.columns["reward"].sum() / episodes == pytest.approx(mean, abs=1 if "gail" in name else 0.01)


@pytest.mark.parametrize(
    ("actions", "named", "expected"),
    [
        (np.arange(7)[:, None] % 2, {}, spaces.Discrete(2)),
        (np.arange(7) % 3 - 1, {}, spaces.Discrete(3, start=-1)),
        (np.column_stack([np.arange(7) % 2, np.arange(7)]), {}, spaces.MultiDiscrete([2, 7])),
        (np.arange(7) * 100, {}, spaces.Box(-np.inf, np.inf, (1,))),
        (np.arange(7) * 100, {"discrete": "actions"}, spaces.Discrete(601)),
        (np.arange(7), {"continuous": "actions"}, spaces.Box(-np.inf, np.inf, (1,))),
        (ROWS, {}, spaces.Box(-np.inf, np.inf, (1,))),
        (ROWS, {"discrete": "actions"}, spaces.Discrete(7)),
    ],
)
def test_whole_numbers_are_choices(actions, named, expected):
    table = table_of(write(actions=actions), demo_columns=named)
    assert (table.spaces.action.space, table.spaces.observation.space) == (expected, spaces.Box(-np.inf, np.inf, (1,)))
    taken = table.spaces.action.decode_batch(table.columns["action"][table.columns["valid"]])
    assert taken.ravel().tolist() == actions.ravel().tolist()


def test_a_trained_policy_keeps_its_spaces():
    path = write_zarr(action=np.arange(14)[:, None] % 3)
    assert spaces_of(path).action.space == spaces.Discrete(3)
    released = spaces_of(path, demo_columns={"continuous": "action"})
    assert spaces_of(path, released).action.space == spaces.Box(-np.inf, np.inf, (1,))
    wider = Spaces.of(spaces.Discrete(716), spaces.Discrete(25))
    path = write(observations=np.arange(7) + 2, actions=np.arange(7))
    assert spaces_of(path).observation.space == spaces.Discrete(9)
    assert spaces_of(path, wider).difference(wider) is None
    demonstrations = EnvDataModule(demonstrations=path, demo_val_fraction=0).demonstrations
    rows = demonstrations.table("train", Policy(wider), windows(), clip=False).rows_of(0)
    assert (rows["observation"].tolist(), rows["action"].ravel().tolist()) == ([2, 3, 4, 4], [0, 1, 2, 0])


def test_masks_give_the_choices_and_are_held_to():
    actions, masks = np.arange(7) % 2, np.tile([True, True, False], (7, 1))
    table = table_of(write(actions=actions, action_mask=masks))
    assert (table.spaces.action.space, table.spaces.masked) == (spaces.Discrete(3), True)
    assert table.columns["action_mask"][table.anchors].tolist() == masks.tolist()
    masks[4, 0] = False
    with pytest.raises(DemonstrationError, match=r"Episode 1 of log\.npz: its mask forbids the action at step 1"):
        table_of(write(actions=actions, action_mask=masks))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"rewards": np.where(ROWS == 4, np.nan, 0)}, r"Episode 1 of log\.npz: column rewards is nan at step 1"),
        ({"next_observations": np.where(FOLLOWING == 50, np.inf, FOLLOWING)}, "Episode 1 .* is inf at step 3"),
        ({"terminals": np.where(ROWS == 4, np.nan, 0)}, "terminals of log.npz is nan in row 4"),
        ({"terminals": None, "timeouts": None}, "nothing that tells its episodes apart.*time_limit"),
        ({"timeouts": np.zeros(6)}, "timeouts of log.npz cannot be used: it has 6 rows for 7 steps"),
        ({"observations": np.zeros((9, 2))}, "observations of log.npz cannot be used: it has 9 rows for 7 steps"),
        ({"rewards": None}, "no column reward, and this algorithm learns from rewards"),
        ({"actions": None}, "no array of actions.*It has: observations, rewards"),
        ({"terminals": ROWS < 0, "timeouts": ROWS >= 0}, "No step of log.npz has a next observation"),
    ],
)
def test_bad_logs_are_refused(arrays, message):
    with pytest.raises(DemonstrationError, match=message):
        table_of(write(**arrays), windows())


def write_robomimic(raw=False, following=True):
    """Episode n sees 100 n + time, and succeeds from its third step of five."""
    with h5py.File("lift.hdf5", "w") as file:
        file.create_group("data").attrs["env_args"] = json.dumps({"env_kwargs": {"control_freq": 20}})
        for number in range(12):
            count, group = 100.0 * number + np.arange(6), file.create_group(f"data/demo_{number}")
            seen = {"object": count[:, None], "agentview_image": np.arange(6, dtype="B").reshape(6, 1, 1, 1)}
            seen["agentview_image"] = seen["agentview_image"] * np.ones((8, 8, 3), "B")
            group.update(actions=count[:5, None] / 2000, states=np.zeros((5, 4)), rewards=np.arange(5.0))
            group["dones"] = np.arange(5) // 2 > 0
            for key, values in seen.items() if not raw else ():
                group.update(
                    {f"obs/{key}": values[:-1]} | {f"next_obs/{key}": values[1:]}
                    if following
                    else {f"obs/{key}": values[:-1]}
                )
        file["mask/valid"] = np.array([b"demo_10", b"demo_2"])
    return "lift.hdf5"


def test_robomimic():
    table = table_of(write_robomimic(), windows())
    assert table.spaces.names == ["observation.agentview_image", "observation.object"]
    assert table.columns["observation.object"][table.columns["first"], 0].tolist() == list(range(0, 1200, 100))
    rows = table.rows_of(10)
    assert rows["observation.object"].ravel().tolist() == list(range(1000, 1006))
    assert rows["observation.agentview_image"][:, 0, 0, 0].tolist() == list(range(6))
    assert (rows["terminated"].any(), rows["truncated"].argmax()) == (False, 4)
    rows = table_of("lift.hdf5", windows(), demo_columns={"terminated": "dones"}).rows_of(1)
    assert (rows["observation.object"].ravel().tolist(), rows["terminated"].argmax()) == ([100, 101, 102, 103], 2)
    assert table_of("lift.hdf5", demo_episodes="valid").episodes == [2, 10]
    with pytest.raises(DemonstrationError, match=r"demo_episodes names 'val'.*Did you mean 'valid'"):
        table_of("lift.hdf5", demo_episodes="val")
    assert len(table_of(write_robomimic(following=False), windows())) == 12 * 4
    with pytest.raises(DemonstrationError, match=r"raw robomimic file.*dataset_states_to_obs"):
        table_of(write_robomimic(raw=True))


def test_check_describes_them():
    ((title, facts),) = check(demonstrations=write(actions=np.arange(7) % 2)).sections.items()
    assert title == "log.npz (D4RL's keys in npz)"
    assert facts["Endings"] == "1 of 3 terminate: column terminals says which"
    assert facts["Actions"].startswith("Discrete(2)")
    assert "{continuous: [actions]}" in facts["Choices"]
    facts = check(demonstrations=write_robomimic()).sections["lift.hdf5 (robomimic)"]
    assert (facts["Subsets"], facts["Episodes"]) == ("valid (2)", "12 of 5 steps, 60 in all, at 20 a second")
