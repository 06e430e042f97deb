"""Several datasets in one run."""

import csv
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from lightning import seed_everything

from rl_lightning import BC, ConfigError, DemonstrationError, EnvDataModule, Imitation, Policy, check, estimate
from rl_lightning.envs.texts import texts_of
from rl_lightning.runtime.checkpoint import KEY, read_checkpoint
from tests.data.demonstrations.test_tasks import lerobot
from tests.data.demonstrations.writing import counting, table_of, write_lerobot, write_zarr
from tests.support import quiet_trainer, same_weights, small

COUNT = counting()[:, None]


def log(path, first, episodes=10, length=4, **arrays):
    """Its observations count up from `first`."""
    Path(path).parent.mkdir(exist_ok=True)
    seen = first + np.arange(episodes * length, dtype=float)[:, None]
    usual = {"observations": seen, "actions": seen / 1000, "rewards": np.ones(len(seen))}
    np.savez(path, **usual | {"timeouts": np.arange(len(seen)) % length == length - 1} | arrays)
    return path


def pair():
    return [log("day1/log.npz", 0), log("day2/log.npz", 1000, episodes=20)]


def test_formats_mix_and_each_dataset_has_its_own_settings():
    Path("plant.csv").write_text("batch,level,valve\n0,7,1\n0,8,2\n1,9,3\n")
    table = {"path": Path("plant.csv"), "columns": {"episode": "batch", "observation": "level", "action": "valve"}}
    table = table_of([write_zarr(), {"path": log("log.npz", 500), "episodes": [1]}, table], demo_episodes=2)
    assert table.spaces.observation.space == table.spaces.action.space == spaces.Box(-np.inf, np.inf, (1,))
    batch = table.gather(table.anchors)
    assert batch["observation"].ravel().tolist() == [*range(5), 100, 101, 102, *range(504, 508), 7, 8, 9]
    assert batch["action"].ravel()[-4:] == pytest.approx([0.507, 1, 2, 3])


def test_frames_come_from_their_own_dataset():
    paths = [
        write_zarr(f"{shade}.zarr", img=np.full((14, size, size, 3), shade, "B")) for shade, size in [(5, 8), (9, 16)]
    ]
    with pytest.raises(DemonstrationError, match=r"img is \[8, 8, 3\] pixels in 5.zarr, but \[16, .*image_size"):
        table_of(paths)
    table = table_of(paths, image_size=[8, 8])
    assert table.gather(table.anchors)["observation.img"][:, 0, 0, 0].tolist() == [5] * 14 + [9] * 14


def test_choices_are_joined():
    table = table_of([log("a.npz", 0, actions=np.arange(40) % 2), log("b.npz", 0, actions=np.full(40, 4))])
    assert table.spaces.action.space == spaces.Discrete(5)
    assert table.gather(table.anchors)["action"].ravel()[38:42].tolist() == [0, 1, 4, 4]


def test_weights_are_shares_of_every_batch():
    def sample(demonstrations, sizes):
        data = EnvDataModule(demonstrations=demonstrations, demo_val_fraction=0)
        data.observe_as(None)
        with closing(data.demonstrations.loader(Policy(data.spaces), Imitation(1), False, 0, 0)) as loader:
            return np.concatenate([loader.sample(size)["observation"].ravel() for size in sizes])

    assert (sample(pair(), [120]) < 1000).sum() == 40
    weighted = [{"path": path, "weight": weight} for path, weight in zip(pair(), (3, 1), strict=True)]
    seen = sample(weighted, [8] * 40)
    assert (seen < 1000).reshape(40, 8).sum(1).tolist() == [6] * 40
    assert np.unique(seen, return_counts=True)[1].tolist() == [6] * 40 + [1] * 80
    assert np.array_equal(sample(weighted, [10_003, 9])[-9:], sample(weighted, [10_012])[-9:])


def test_a_run_scores_and_records_each_and_resumes_exactly():
    def fit(steps, ckpt_path=None):
        seed_everything(0, verbose=False)
        trainer, model = quiet_trainer(max_steps=steps), BC(hidden_sizes=[8], batch_size=8)
        listed = [{"path": path, "weight": 1} for path in pair()]
        trainer.fit(model, EnvDataModule(demonstrations=listed, total_steps=6, val_every=3), ckpt_path=ckpt_path)
        trainer.save_checkpoint("model.ckpt")
        return trainer, model

    trainer, straight = fit(-1)
    losses = {
        name: float(trainer.callback_metrics[f"val/{name}loss"]) for name in ("", "day1/log.npz/", "day2/log.npz/")
    }
    assert losses[""] == pytest.approx((losses["day1/log.npz/"] + 2 * losses["day2/log.npz/"]) / 3)
    assert losses["day1/log.npz/"] != losses["day2/log.npz/"]
    fit(3)
    assert same_weights(straight, fit(-1, "model.ckpt")[1])
    record = read_checkpoint("model.ckpt")[KEY]
    assert {name: len(each) for name, each in record["trained_on"].items()} == {"day1/log.npz": 8, "day2/log.npz": 16}
    settings = record["origin"]["settings"]
    assert "day1" not in settings["data.demonstrations"]
    assert len(set(settings["data.demonstrations_content"].split("+"))) == 2
    # Alone, and so under another name, a dataset holds out what it did.
    model = BC.load_from_checkpoint("model.ckpt")
    quiet_trainer().test(model, EnvDataModule(demonstrations="day2/log.npz"), verbose=False)
    assert len(model.episodes) == 2
    assert not {row["episode"] for row in model.episodes} & set(record["trained_on"]["day2/log.npz"])
    found = estimate("model.ckpt", updates=50, hidden_sizes=[4], gamma=0.5, track=False)
    assert found.episodes == 6


def test_statistics_are_joint():
    model = small("diffusion")
    quiet_trainer().fit(model, EnvDataModule(demonstrations=pair(), total_steps=1, val_every=0))
    actions = [model.policy.act(np.float32([seen])) for seen in range(0, 1080, 60)]
    assert 0.04 < np.max(actions) <= 1.08


def test_an_episode_that_two_datasets_share_is_only_trained_on():
    split = EnvDataModule(demonstrations=[log("a.npz", 0), log("b.npz", 0, episodes=30)]).demonstrations.split
    assert split["val"]
    assert min(number % 2**32 for number in split["val"] + split["test"]) >= 10


@pytest.mark.parametrize("action", [0, 0.5], ids=["by chance", "a toy"])
def test_episodes_that_repeat_keep_their_own_datasets_split(action):
    """They are known by their count, or where nearly all are copies, by number alone."""
    same = {"observations": np.zeros((80, 1)), "actions": np.full((80, 1), action)}
    listed = [{"path": log("a.npz", 0, 20, **same), "episodes": 7}, log("b.npz", 0, 20, **same), log("c.npz", 0, 1)]
    source, trained_on, uses = EnvDataModule(demonstrations=listed).demonstrations, {}, {}
    split = source.split
    source.note_use(trained_on, uses)
    source.recall(trained_on, uses, resumes=True)
    assert (source.split, trained_on["c.npz"]) == (split, [0])


def test_tasks_are_joined_by_their_text():
    first = lerobot("a", indices=np.zeros(14, int), tasks=["push"])
    second = lerobot("b", indices=np.zeros(14, int), tasks=["pull"], action=-COUNT)
    table = table_of([first, second, {"path": write_zarr(), "task": "push"}])
    assert texts_of(table.gather(table.anchors)["observation.task"]) == ["push"] * 14 + ["pull"] * 14 + ["push"] * 14
    assert table_of([first, {"path": "demo.zarr", "task": "push"}]).spaces.names == ["observation.state"]
    assert table_of([first, second], drop_observations=["task"]).spaces.names == ["observation.state"]
    with pytest.raises(DemonstrationError, match=r"demo\.zarr has no column of text for task"):
        table_of([first, second, "demo.zarr"])


def test_a_mismatch_is_named():
    wide, felt = write_zarr("wide.zarr", state=np.zeros((14, 2))), write_zarr("felt.zarr", force=COUNT)
    with pytest.raises(DemonstrationError, match=r"state is \[1\] numbers in demo.zarr, but \[2\] numbers in wide"):
        table_of([write_zarr(), wide])
    with pytest.raises(DemonstrationError, match=r"demo.zarr has state, but felt.zarr has force, state.*'\[force\]'"):
        table_of(["demo.zarr", felt])
    assert len(table_of(["demo.zarr", felt], drop_observations=["force"])) == 28
    with pytest.raises(ConfigError, match="drop_observations names 'forse'"):
        table_of(["demo.zarr", felt], drop_observations=["forse"])
    for name, order in {"xy": ["x", "y"], "yx": {"motors": ["y", "x"]}}.items():
        write_lerobot(
            name, action=np.zeros((14, 2)), features={"action": {"dtype": "float64", "shape": [2], "names": order}}
        )
    with pytest.raises(DemonstrationError, match="action is x, y in xy, but y, x in yx"):
        table_of(["xy", "yx"])
    info = write_lerobot("fast") / "meta/info.json"
    info.write_text(info.read_text().replace('"fps": 10', '"fps": 30'))
    with pytest.raises(DemonstrationError, match="robot has 10 steps a second, and fast has 30"):
        table_of([write_lerobot(), "fast"])
    assert "fast has 30" in check(demonstrations=["robot", "fast"]).faults[0]
    assert len(table_of(["robot", {"path": "fast", "fps": 10}])) == 28


@pytest.mark.parametrize(
    ("listed", "message"),
    [
        ([], "an empty list"),
        (["a", {"path": "b", "weight": 2}], "Give every dataset in demonstrations a weight, or none"),
        ([{"path": "a", "weight": 0}], "The weight of a must be a number above 0"),
        ([{"path": "a", "wieght": 1}], "no setting 'wieght'. Did you mean 'weight'"),
        ([{"weight": 1}], "is a path, or"),
        (["a", "./a"], "has a 2 times. Give each a name"),
    ],
)
def test_a_bad_list_is_refused(listed, message):
    with pytest.raises(ConfigError, match=message):
        EnvDataModule(demonstrations=listed)


def test_the_command_line(cli):
    pair()
    listed = "--data.demonstrations '[{path: day1/log.npz, weight: 3, name: old}, {path: day2/log.npz, weight: 1}]'"
    code, output, error = cli(f"check {listed}")
    assert code == 0, output + error
    assert output.index("old: day1/log.npz") < output.index("75.0% of the samples") < output.index("day2/log.npz (")
    short = "--model.hidden_sizes [8] --data.total_steps 2 --trainer.logger false --run_dir run"
    assert cli(f"fit --model BC {listed} {short} --monitor val/old/loss")[0] == 0
    assert cli("test --ckpt_path run/best.ckpt --trainer.logger false")[0] == 0
    rows = list(csv.DictReader(Path("run/test_episodes.csv").read_text().splitlines()))
    assert [row["dataset"] for row in rows] == ["day2/log.npz", "day2/log.npz", "old"]
    assert all(int(row["episode"]) < 20 for row in rows)
