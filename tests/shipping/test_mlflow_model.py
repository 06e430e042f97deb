import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import mlflow
import numpy as np
import pytest
import torch
from gymnasium import spaces

from rl_lightning import ConfigError, NonFiniteError, load_policy, log_policy, make_trainer
from rl_lightning.cli import main
from rl_lightning.runtime.checkpoint import KEY, read_checkpoint
from tests.probes import Strict
from tests.support import SMALL, fit, quiet_trainer, small, small_data


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(autouse=True)
def client(store, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{store}/mlflow.db")
    return lambda: mlflow.MlflowClient()


def test_a_registered_policy_belongs_to_its_run_and_has_no_buffer(client, store, capsys):
    trainer = make_trainer("run", enable_progress_bar=False)
    trainer.fit(small("sac"), small_data("sac", normalize_observations=True))
    for _ in range(2):
        main("export --ckpt_path run/last.ckpt --format mlflow --register swing".split())  # noqa: SIM905
    assert "'models:/swing/2'" in capsys.readouterr().out
    assert client().get_model_version("swing", "2").run_id == trainer.logger.run_id
    observations = np.float32(np.random.default_rng(0).normal(size=(9, 3)))
    actions, policy = mlflow.pyfunc.load_model("models:/swing/2").predict(observations), load_policy("run/last.ckpt")
    np.testing.assert_allclose(actions, [policy.act(each) for each in observations], atol=1e-5)
    assert "run" not in read_checkpoint(next(store.rglob("policy.ckpt")))[KEY]


def test_a_model_takes_no_secret_project_file_or_unnamed_code_along_and_refuses_nan(cli, store):
    for name in ("pyproject.toml", "uv.lock"):
        Path(name).touch()
    trainer = quiet_trainer()
    trainer.fit(small("sac"), small_data("sac", total_steps=0))
    trainer.save_checkpoint("policy.ckpt")
    checkpoint = read_checkpoint("policy.ckpt")
    checkpoint[KEY]["config"]["model"]["class_path"] = "my_stranger.SAC"
    checkpoint[KEY]["config"]["data"]["env_kwargs"] = {"token": "made-up-token"}
    torch.save(checkpoint, "theirs.ckpt")
    Path("my_stranger.py").write_text("from rl_lightning import SAC")
    uri = cli("export --ckpt_path theirs.ckpt --format mlflow --model SAC")[1].split("'")[1]
    with pytest.raises(NonFiniteError, match="observation"):
        mlflow.pyfunc.load_model(uri).predict(np.float32([[np.nan, 0, 0]]))
    assert "my_stranger" not in sys.modules
    assert not [*store.rglob("uv.lock"), *store.rglob("pyproject.toml")]
    assert not any(b"made-up" in path.read_bytes() for path in store.rglob("policy.ckpt"))


def test_a_category_outside_its_space_is_refused_by_name():
    env = partial(Strict, spaces.MultiDiscrete([3, 2], start=[1, 0]), spaces.Discrete(2))
    fit(small("a2c"), env, 0).save_checkpoint("policy.ckpt")
    model = mlflow.pyfunc.load_model(log_policy("policy.ckpt"))
    assert model.predict(np.array([[3, 1]])).tolist() == [load_policy("policy.ckpt").act([3, 1])]
    for outside, value in (([4, 0], 4), ([1, -1], -1)):
        with pytest.raises(ConfigError, match=f"observation holds {value}, outside its space"):
            model.predict(np.array([outside]))


@pytest.mark.parametrize("name", sorted(SMALL.keys() - {"a2c", "bc", "sac", "ddpg", "tqc", "xqc", "qmix", "tdmpc"}))
def test_every_kind_of_policy_loads_and_acts(name):
    trainer, data = quiet_trainer(), small_data(name, total_steps=0, frame_stack=2 if name == "ppo" else None)
    trainer.fit(small(name), data)
    trainer.save_checkpoint("policy.ckpt")
    overrides = {"sampler": "ddim", "sampling_steps": 1} if name == "diffusion" else {}
    model = mlflow.pyfunc.load_model(log_policy("policy.ckpt", **overrides))
    inputs = {spec.name: np.zeros((1, *spec.shape[1:]), spec.type) for spec in model.metadata.get_input_schema()}
    if name == "wqmix":
        outputs = model.predict(
            {key: value | ("mask" in key) if value.dtype == bool else value for key, value in inputs.items()}
        )
        assert sum(key.startswith("action.") for key in outputs) == 3
        return
    observation, _ = gym.make(data.arguments["env"]).reset(seed=0)
    outputs = model.predict(inputs | {"observation": observation[None]} if len(inputs) > 1 else observation[None])
    wanted = type(trainer.lightning_module).load_from_checkpoint("policy.ckpt", **overrides).policy.act(observation)
    np.testing.assert_allclose((outputs["action"] if len(inputs) > 1 else outputs)[0], wanted, atol=1e-5)
