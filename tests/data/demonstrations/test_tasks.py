"""A dataset's task reaches the policy when there are several."""

import json
from functools import partial
from pathlib import Path

import h5py
import lightning as L
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces
from pyarrow import csv

from rl_lightning import ConfigError, DemonstrationError, EnvDataModule, check, estimate, load_policy
from rl_lightning.envs.texts import texts_of
from tests.data.demonstrations.writing import (
    LENGTHS,
    counting,
    table_of,
    windows,
    write_lerobot,
    write_minari,
    write_zarr,
)
from tests.probes import UNIT, Strict
from tests.support import quiet_trainer, same_weights, small

TASKS = ["push left", "poussé à droite"]
INDICES = np.repeat([0, 1, 0], LENGTHS)
TEXTS = np.array(TASKS)[INDICES]
STATE = spaces.Box(-np.inf, np.inf, (1,))


def lerobot(path="robot", version="v3.0", key="__index_level_0__", indices=INDICES, tasks=TASKS, **columns):
    write_lerobot(path, version, task_index=indices, **columns)
    # In reverse, since only the index says which is which.
    rows = [{"task_index": index, key: task} for index, task in enumerate(tasks)][::-1]
    if version == "v3.0":
        pq.write_table(pa.Table.from_pylist(rows), f"{path}/meta/tasks.parquet")
    else:
        Path(path, "meta/tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return path


def log(path="log.npz"):
    ends = np.isin(np.arange(len(TEXTS)), np.cumsum(LENGTHS) - 1)
    columns = {"observations": counting()[:, None], "actions": counting()[:, None] / 1000, "timeouts": ends}
    if path.endswith("npz"):
        np.savez(path, task=TEXTS, **columns)
    elif path.endswith("csv"):
        csv.write_csv(pa.table({name: each.ravel() for name, each in columns.items()} | {"task": TEXTS}), path)
    else:
        with h5py.File(path, "w") as file:
            file.update(columns | {"task": np.array(TEXTS.tolist(), h5py.string_dtype())})
    return path


def tasks_in(table, name="observation.task"):
    return texts_of(table.columns[name][table.columns["valid"]].tolist())


def imitate(path, ckpt_path=None, model=None, **data):
    L.seed_everything(0, verbose=False)
    trainer, data = quiet_trainer(), EnvDataModule(demonstrations=path, **{"total_steps": 2, "val_every": 0} | data)
    trainer.fit(model or small("diffusion"), data, ckpt_path=ckpt_path)
    trainer.save_checkpoint("policy.ckpt")
    return trainer.lightning_module


WRITERS = {
    "v3.0": lerobot,
    "v3.0-named": partial(lerobot, key="task"),
    "v2.1": partial(lerobot, version="v2.1", key="task"),
    "strings": lambda: write_lerobot(task=TEXTS.tolist(), features={"task": {"dtype": "string", "shape": [1]}}),
    "zarr": lambda: write_zarr(task=TEXTS),
    "npz": log,
    "csv": partial(log, "log.csv"),
    "hdf5": partial(log, "log.hdf5"),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_each_step_has_its_task_unless_there_is_one_or_it_is_dropped(write):
    path = write()
    assert tasks_in(table_of(path)) == TEXTS.tolist()
    for arguments in ({"demo_episodes": [0, 2]}, {"drop_observations": ["task"]}):
        assert len(table_of(path, **arguments).shapes) == 1


@pytest.mark.parametrize("data_format", ["arrow", "parquet"])
def test_minaris_text_is_observed_where_its_space_has_it(monkeypatch, data_format):
    seen = spaces.Dict(goal=spaces.Dict(words=spaces.Text(9)), x=UNIT)
    dataset, path = write_minari(monkeypatch, seen, UNIT, data_format=data_format)
    recorded = [text for episode in dataset for text in episode.observations["goal"]["words"]]
    assert texts_of(table_of(path, windows()).columns["observation.goal.words"].tolist()) == recorded
    assert list(table_of(path, drop_observations=["goal.words"]).shapes) == ["observation.x"]


def test_naming_columns_keeps_the_task_and_naming_a_text_keeps_the_columns():
    path = lerobot(order=TEXTS[::-1].tolist(), features={"order": {"dtype": "string"}})
    assert tasks_in(table_of(path, demo_columns={"arm": "observation.state"})) == TEXTS.tolist()
    named = table_of(path, demo_columns={"task": "order"})
    assert (list(named.shapes), tasks_in(named)) == (["observation.state", "observation.task"], TEXTS[::-1].tolist())
    assert tasks_in(table_of(path, demo_columns={"task": "task"}, demo_episodes=[1])) == [TASKS[1]] * 3


def test_a_task_with_no_listed_text_goes_by_its_number_and_a_missing_one_is_named():
    assert set(tasks_in(table_of(write_lerobot(task_index=INDICES)))) == {"task 0", "task 1"}
    path = write_lerobot("holes", task=[*TEXTS[:-1], None], features={"task": {"dtype": "string"}})
    with pytest.raises(DemonstrationError, match=r"column task .* holds no text.*drop_observations '\[task\]'"):
        table_of(path)


@pytest.mark.parametrize("name", ["diffusion", "act"])
def test_the_policy_depends_on_the_tasks_knows_them_and_learns_more(name):
    first = imitate(lerobot(), model=small(name))
    assert not same_weights(first, imitate(lerobot("swapped", indices=1 - INDICES), model=small(name)))
    policy = load_policy("policy.ckpt")
    left, right = (load_policy("policy.ckpt").act({"state": [0], "task": task}) for task in TASKS)
    assert left != right
    assert policy.act({"state": [0], "task": "pousse\u0301 a\u0300 droite "}) == right
    with pytest.raises(ConfigError, match=r"'lift', .* It knows 'poussé à droite', 'push left'"):
        policy.act({"state": [0], "task": "lift"})
    imitate(lerobot("more", indices=0 * INDICES, tasks=["lift"]), model=first)
    assert load_policy("policy.ckpt").texts.known == {*TASKS, "lift"}


@pytest.mark.parametrize("name", ["bc", "iql"])
def test_offline_learners_and_an_estimate_tell_the_tasks_apart(caplog, name):
    """One-step episodes that look alike. Each task has its own action, and only the first task pays."""
    first = np.arange(40) % 2 == 0
    columns = {
        "actions": np.int64(first),
        "rewards": np.float32(first),
        "terminals": np.ones(40),
        "timeouts": np.zeros(40),
    }
    for path, seen in (("train.npz", 0.0), ("other.npz", 1e-3)):
        np.savez(path, observations=np.full((40, 1), seen), task=np.where(first, *TASKS), **columns)
    imitate("train.npz", model=small(name, lr=0.01), total_steps=40)
    policy = load_policy("policy.ckpt")
    assert [policy.act({"observation": [0], "task": task}) for task in TASKS] == [1, 0]
    found = estimate(
        "policy.ckpt", "other.npz", gamma=0, updates=80, batch_size=16, hidden_sizes=[8], lr=0.02, track=False
    )
    assert found.value == pytest.approx(0.5, abs=0.1)
    np.savez("new.npz", observations=np.ones((40, 1)), task=np.where(first, TASKS[0], "lift"), **columns)
    assert "will refuse" not in caplog.text
    estimate("policy.ckpt", "new.npz", gamma=0, updates=5, batch_size=4, hidden_sizes=[2], track=False)
    assert "The estimate met texts that training never did, and `act` will refuse: 'lift'." in caplog.text


def test_a_policy_that_never_had_the_task_resumes_as_it_was_and_says_so(caplog):
    path, constant = lerobot(), {"lr_schedule": "constant"}
    whole = imitate(path, model=small("diffusion", **constant), total_steps=4, drop_observations=["task"])
    imitate(path, model=small("diffusion", **constant), drop_observations=["task"])
    assert "several tasks" not in caplog.text
    assert same_weights(whole, imitate(path, "policy.ckpt", small("diffusion", **constant), total_steps=4))
    assert "several tasks in its column task" in caplog.text


def test_an_envs_text_takes_the_task_and_an_env_with_none_is_warned_of(caplog):
    path, told = lerobot(), partial(Strict, spaces.Dict(state=STATE, mission=spaces.Text(9)))
    assert imitate(path, env=told).policy.texts.known == set(TASKS)
    assert "several tasks" not in caplog.text
    imitate(path, env=partial(Strict, STATE))
    assert "so the policy will blend them" in caplog.text
    with pytest.raises(DemonstrationError, match="no column of text for mission"):
        imitate(write_zarr(), env=told)


def test_check_lists_the_tasks_and_a_text_encoder_needs_some():
    assert "it showed 'poussé à droite', 'push left'; column task" in str(check(demonstrations=lerobot()))
    with pytest.raises(ConfigError, match=r"text_encoder would do nothing.*\{task: task\}"):
        imitate(write_zarr(), model=small("diffusion", text_encoder="anything"))
