"""Columns and files as people leave them: unused, split, renamed, misplaced or stray."""

import shutil
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
import zarr
from gymnasium import spaces

from rl_lightning import DemonstrationError, EnvDataModule, Imitation, Policy, Spaces
from tests.data.demonstrations.writing import counting, table_of, windows, write_lerobot, write_minari, write_zarr

COUNT = counting()[:, None]
UNIT = spaces.Box(-1, 1, (1,))
WRITERS = {"zarr": write_zarr} | {each: partial(write_lerobot, version=each) for each in ("v2.1", "v3.0")}
every_writer = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


def is_whole(table):
    """Whether it holds what the writers write by default, and nothing else."""
    valid = table.columns["valid"]
    found = {name: table.columns[name][valid] for name in (*table.shapes, "action")}
    wanted = {"observation.state": COUNT, "action": COUNT / 1000}
    return found.keys() == wanted.keys() and all(np.allclose(found[name], wanted[name]) for name in wanted)


def beside_env(path, action_space, **arguments):
    policy = Policy(Spaces.of(spaces.Box(0, 999, (1,)), action_space))
    data = EnvDataModule(demonstrations=path, demo_val_fraction=0, **arguments)
    return data.demonstrations.table("train", policy, Imitation(1), clip=False)


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_lerobot_columns_that_nothing_uses_cannot_fail(version):
    odd = {"observation.said": [[{"role": "user"}]] * 14, "contacts": [[1.0] * row for row in range(14)]}
    features = {name: {"dtype": "float32", "shape": [1]} for name in ("contacts", "never_written")}
    features["observation.said"] = {"dtype": "language", "shape": [1]}
    path = write_lerobot(version=version, features=features, **odd, **{"next.reward": np.nan * counting()})
    assert is_whole(table_of(path))
    assert is_whole(table_of(path, drop_observations=["said"]))
    with pytest.raises(DemonstrationError, match=r"observation.said .* holds no numbers"):
        table_of(path, demo_columns={"said": "observation.said"})
    with pytest.raises(DemonstrationError, match=r"contacts in episode 0 .* differ in length.*drop_observations"):
        table_of(path, demo_columns={"touch": "contacts"})


def test_zarr_columns_that_nothing_uses_cannot_fail():
    data = zarr.open_group(write_zarr(seed=np.arange(3), broken=COUNT))["data"]
    data.create_array("note", shape=(14,), dtype=str)
    data.create_array("rate", data=np.array(10))
    described = Path("demo.zarr/data/broken/.zarray")
    described.write_text(described.read_text().replace('"blosc"', '"unknown"'))
    assert is_whole(table_of("demo.zarr", drop_observations=["broken"]))
    with pytest.raises(DemonstrationError, match=r"column broken .*unknown.*drop_observations '\[broken\]'"):
        table_of("demo.zarr")


@every_writer
def test_stray_files_are_passed_over(write):
    path = Path(write("outer/demo.zarr"))
    for each in [path, *path.rglob("*")]:
        each.with_name(f"._{each.name}").write_bytes(b"\0\5\26\7")
    for each in path.rglob("file-000.parquet"):
        shutil.copy(each, each.with_name("file-000 copy.parquet"))
    (path / "data/.ipynb_checkpoints").mkdir()
    Path("outer/metadata.json").write_text("{}")
    assert is_whole(table_of("outer"))
    if write is write_zarr:
        shutil.copytree(path, "outer/__MACOSX")
        assert is_whole(table_of(shutil.make_archive("demo", "zip", "outer")))


@every_writer
def test_an_action_may_be_called_actions(write):
    assert is_whole(table_of(write(action=None, actions=COUNT / 1000)))


@every_writer
@pytest.mark.parametrize("separator", ["_", "."])
def test_a_split_action_is_joined(write, separator):
    arm, gripper = (f"action{separator}{part}" for part in ("arm", "gripper"))
    parts = {arm: COUNT * [0.001, 0.002], gripper: counting() * 0.003, "action_is_pad": counting() < 0}
    # zarr keeps dotted names in groups.
    path = write(action=None, **{n.replace(".", "/") if write is write_zarr else n: v for n, v in parts.items()})
    flat, named = spaces.Box(-1, 1, (3,)), spaces.Dict([("gripper", UNIT), ("arm", spaces.Box(-1, 1, (2,)))])
    alone = table_of(path)
    assert list(alone.spaces.action.space) == ["arm", "gripper"]
    for table, expected in [
        (alone, [1, 2, 3]),
        (beside_env(path, flat), [1, 2, 3]),
        (beside_env(path, named), [3, 1, 2]),
        (beside_env(path, flat, demo_columns={"action": [gripper, arm]}), [3, 1, 2]),
        (table_of(path, demo_columns={"action": [gripper, arm]}), [3, 1, 2]),
        (table_of(path, demo_columns={"action.hand": gripper}), [3]),
    ]:
        assert table.rows_of(1)["action"][0] * 10 == pytest.approx(expected)
    with pytest.raises(DemonstrationError, match=r"arm \+ .*gripper has rows of \[2\] \+ .* needs \[1\]"):
        beside_env(path, UNIT)


def test_the_order_of_a_zarrs_parts_is_not_guessed():
    path = write_zarr(action=None, action_gripper=COUNT / 999, action_pose=COUNT / 999)
    with pytest.raises(DemonstrationError, match=r"order.*\{action: \[action_gripper, action_pose\]\}"):
        beside_env(path, spaces.Box(-1, 1, (2,)))


def test_observations_can_be_joined_and_a_whole_action_comes_before_its_parts():
    path = write_lerobot(**{"observation.force": -COUNT, "action.joints": COUNT})
    rows = table_of(path, demo_columns={"all": ["observation.force", "observation.state"]}).rows_of(1)
    assert rows["observation.all"][0].tolist() == [-100, 100]
    assert rows["action"][0] == pytest.approx([0.1])


def test_a_row_is_as_wide_as_it_is_stored():
    path = write_lerobot(features={"observation.state": {"dtype": "float32", "shape": [6]}})
    assert is_whole(table_of(path))


def test_a_trained_policy_keeps_its_columns_when_the_dataset_gains_some():
    trained = table_of(write_zarr("old.zarr")).spaces
    grown = EnvDataModule(demonstrations=write_zarr(force=COUNT)).demonstrations
    assert grown.spaces([], None).difference(trained)
    assert not grown.spaces([], None, trained).difference(trained)


@pytest.mark.parametrize("seen", [spaces.Box(-np.inf, np.inf, (8, 8)), spaces.Box(0, 255, (8, 8, 1), np.uint8)])
def test_a_trained_policy_goes_on_reading_depth_as_it_did(seen):
    trained = Spaces.of(spaces.Dict(depth=seen), spaces.Box(-np.inf, np.inf, (1,)))
    data = EnvDataModule(demonstrations=write_zarr(depth=np.full((14, *seen.shape), 0.2)), demo_val_fraction=0)
    assert not data.demonstrations.spaces([], None, trained).difference(trained)
    rows = data.demonstrations.table("train", Policy(trained), Imitation(1), clip=False).rows_of(0)
    assert np.unique(rows["observation.depth"]) == pytest.approx([51 if seen.dtype == np.uint8 else 0.2])


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_a_count_takes_the_first_episodes_that_there_are(version):
    assert table_of(write_lerobot(version=version, first=10), demo_episodes=2).episodes == [10, 11]


def test_minari_episodes_may_have_been_deleted(monkeypatch, caplog):
    _, path = write_minari(monkeypatch, UNIT, UNIT)
    with h5py.File(f"{path}/data/main_data.hdf5", "a") as file:
        del file["episode_0"]
    assert table_of(path, demo_episodes=1).episodes == [1]
    assert "lists 3 episodes, and holds 2" in caplog.text


def test_rows_are_found_in_another_file_than_the_listed_one():
    path = write_lerobot(listed=lambda episode: {"data/file_index": 0})
    assert is_whole(table_of(path))
    first, second = sorted(path.glob("data/*/*"))
    early, late = pq.read_table(first), pq.read_table(second)
    # The second episode now straddles the files, and the first is upside down.
    pq.write_table(early.take([4, 3, 2, 1, 0, 5]), first)
    pq.write_table(early.from_batches([*early[6:].to_batches(), *late.to_batches()]), second)
    assert is_whole(table_of(path))
    pq.write_table(early[6:], second)
    with pytest.raises(DemonstrationError, match=r"episode 2 .* listed under file-000.parquet"):
        table_of(path)


def test_a_renumbered_file_may_keep_its_old_number_inside():
    assert is_whole(table_of(write_lerobot(version="v2.1", episode_index=np.full(14, 77))))


def test_a_clone_without_its_large_files_is_named():
    next(write_lerobot().glob("data/*/file-001*")).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(DemonstrationError, match="git lfs pull"):
        table_of("robot")


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
@pytest.mark.parametrize("seen", [UNIT, spaces.Box(0, 255, (4, 4, 3), np.uint8)], ids=["vector", "image"])
def test_a_minari_episode_with_no_final_observation_loses_only_its_last_step(monkeypatch, data_format, seen):
    _, path = write_minari(monkeypatch, seen, UNIT, unfinished=[1, 2], data_format=data_format)
    table = table_of(path, windows())
    # The second episode terminates, so what followed its last action does not matter.
    assert [table.rows_of(number)["valid"].sum() for number in range(3)] == [5, 3, 5]
    assert len(np.unique(table.rows_of(2)["observation"], axis=0)) == 6
    assert len(table_of(path)) == 14


def test_a_zarr_column_with_more_rows_is_paired_or_refused():
    table = table_of(write_zarr(state=counting((6, 4, 7))[:, None], reward=counting()), windows())
    assert table.rows_of(1)["observation.state"].ravel().tolist() == [100, 101, 102, 103]
    assert is_whole(table_of(write_zarr(state=np.pad(COUNT, ((0, 50), (0, 0))))))
    with pytest.raises(DemonstrationError, match="has 28 rows for 14 steps"):
        table_of(write_zarr(state=COUNT.repeat(2, 0)))


def test_a_damaged_chunk_fails_only_its_own_episode():
    Path(write_zarr(), "data/state/3.0").write_text("x")
    assert len(table_of("demo.zarr", demo_episodes=2)) == 8
    with pytest.raises(DemonstrationError, match="state in episode 2"):
        table_of("demo.zarr")


def test_an_installed_minari_dataset_opens_by_its_id(monkeypatch):
    write_minari(monkeypatch, UNIT, UNIT)
    assert len(table_of("demo-v0")) == 14
    with pytest.raises(DemonstrationError, match="minari download demo-v1"):
        table_of("demo-v1")
