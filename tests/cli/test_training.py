import csv
import io
import os
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pytest
import torch
import yaml
from lightning import Trainer

from rl_lightning import PPO, EnvDataModule

TINY = (
    "--model PPO --model.rollout_steps 16 --model.batch_size 16 --model.epochs 1 --data.env Pendulum-v1 "
    "--data.env_kwargs.max_episode_steps 1e1 --data.total_steps 32 --data.val_every 0 --data.test_episodes 2"
)
QUIET = "--trainer.logger false --trainer.enable_progress_bar false"

MY_CODE = """
from pathlib import Path
import gymnasium as gym
from rl_lightning import PPO

Path("imported").touch()

class MyPPO(PPO):
    def __init__(self, bonus: float = 0.0, **kwargs):
        kwargs.setdefault("gae_lambda", 0.5)
        super().__init__(**kwargs)
        self.bonus = bonus

class FixedPPO(PPO):
    def __init__(self, **kwargs):
        super().__init__(gamma=0.5, **kwargs)

class Buggy(PPO):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        int("my own bug")

class Breaks(gym.Wrapper):
    def step(self, action):
        raise KeyError("my own bug")

def make(**kwargs):
    return gym.make("Pendulum-v1", **kwargs)
"""


@pytest.fixture
def run(cli):
    def run(line):
        code, out, err = cli(f"{line} {QUIET}")
        assert code == 0, err
        return out

    return run


@pytest.fixture
def my_code():
    Path("my_code.py").write_text(MY_CODE)


def forget_my_code():
    del sys.modules["my_code"]
    Path("imported").unlink()


def load(path):
    return torch.load(path, weights_only=True)


def same_weights(first, second):
    first, second = load(first)["state_dict"], load(second)["state_dict"]
    return all(torch.equal(first[name], second[name]) for name in first)


def config(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


def returns(path):
    with open(path, newline="") as file:
        return [float(row["return"]) for row in csv.DictReader(file)]


def test_a_default_run_prints_no_warning_and_says_where_it_is():
    flags = "--config ppo/cartpole --data.total_steps 512 --data.val_episodes 1 --model.epochs 1 --run_dir a"
    done = subprocess.run([sys.executable, "-m", "rl_lightning", "fit", *flags.split()], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "Results are in a" in done.stdout
    assert {"config.yaml", "last.ckpt", "best.ckpt"} <= set(os.listdir("a"))
    assert Path("mlflow.db").exists()


def test_a_runs_config_repeats_it_in_a_new_folder(run):
    run(f"fit {TINY} --seed_everything true --name 1e3 --run_dir a")
    run("fit --config a/config.yaml")
    (again,) = Path("runs").iterdir()
    assert config(again) == config("a")
    assert config("a")["name"] == "1e3"
    assert config("a")["trainer"] == {"logger": False, "enable_progress_bar": False}
    assert same_weights("a/last.ckpt", again / "last.ckpt")
    run("fit --config a/config.yaml --seed_everything 1 --run_dir b")
    assert not same_weights("a/last.ckpt", "b/last.ckpt")


def test_resume_takes_the_saved_config_under_what_is_explicit(run):
    run(f"fit {TINY} --seed_everything 3 --model.gamma 0.5 --run_dir a")
    run("fit --model.lr 0.125 --data.total_steps 64 --ckpt_path a/last.ckpt")
    checkpoint = load("a/last.ckpt")
    assert checkpoint["global_step"] == 64
    assert checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] == 0.125
    assert (config("a")["seed_everything"], config("a")["model"]["init_args"]["gamma"]) == (3, 0.5)


def test_resume_refuses_another_algorithm_or_seed(run, refused):
    run(f"fit {TINY} --run_dir a")
    for flags, reason in [("--model A2C", "was trained by PPO"), ("--seed_everything 1", "has seed 0")]:
        message = refused(f"fit --ckpt_path a/last.ckpt {flags}")
        assert reason in message
        assert "--init_from" in message


def test_evaluation_takes_overrides_and_forgets_the_machine(cli, run, resolved):
    run(f"fit {TINY} --trainer.precision 32 --trainer.max_steps 99 --resources.local_mode --run_dir a")
    saved = resolved("--ckpt_path a/best.ckpt", command="test")
    assert (saved["trainer"], saved["resources"]) == ({"precision": 32}, None)
    run("test --ckpt_path a/best.ckpt")
    run("test --ckpt_path a/best.ckpt --data.test_episodes 3 --data.eval_env_kwargs.g 3 --run_dir b")
    usual, light = returns("a/test_episodes.csv"), returns("b/test_episodes.csv")
    assert (len(usual), len(light)) == (2, 3)
    assert usual != light[:2]
    assert "val/return" in cli("validate --ckpt_path a/best.ckpt --trainer.logger false")[1]


def test_init_from_starts_a_new_run_at_the_saved_weights(run):
    run(f"fit {TINY} --name first --run_dir a")
    run("fit --init_from a/best.ckpt --seed_everything 7 --model.lr 1e-9 --data.total_steps 16 --run_dir b")
    before, after = load("a/best.ckpt"), load("b/last.ckpt")
    assert after["global_step"] == 16
    assert (config("b")["name"], config("b")["data"]["env"]) == (None, "Pendulum-v1")
    for name, weight in before["state_dict"].items():
        if "normalizer" not in name:
            torch.testing.assert_close(after["state_dict"][name], weight)


def test_a_checkpoint_from_python_needs_only_the_env_it_could_not_record(run, refused):
    trainer = Trainer(logger=False, enable_checkpointing=False, enable_progress_bar=False)
    data = EnvDataModule(lambda: gym.make("CartPole-v1"), total_steps=16, val_every=0, test_episodes=2)
    trainer.fit(PPO(rollout_steps=16, batch_size=16, epochs=1), data)
    trainer.save_checkpoint("a.ckpt")
    assert "Add --data.env" in refused("test --ckpt_path a.ckpt")
    run("test --ckpt_path a.ckpt --data.env CartPole-v1")
    assert len(returns("test_episodes.csv")) == 2


@pytest.mark.usefixtures("my_code")
def test_a_subclass_takes_its_own_arguments_and_those_it_forwards(run):
    run(f"fit {TINY} --model my_code.MyPPO --model.bonus 2 --model.gamma 0.5 --run_dir a")
    arguments = config("a")["model"]["init_args"]
    assert (arguments["bonus"], arguments["gamma"], arguments["gae_lambda"]) == (2, 0.5, 0.5)


@pytest.mark.usefixtures("my_code")
def test_a_subclass_that_fixes_an_argument_resumes(run, refused):
    run(f"fit {TINY} --model my_code.FixedPPO --run_dir a")
    run("fit --config a/config.yaml --ckpt_path a/last.ckpt --data.total_steps 48")
    assert load("a/last.ckpt")["global_step"] == 48
    assert "model.gamma" in refused("fit --config a/config.yaml --model.gamma 0.9")


@pytest.mark.usefixtures("my_code")
@pytest.mark.parametrize("flag", ["--model my_code.MyPPO", "--data.env my_code:make"])
def test_a_checkpoints_code_runs_only_when_the_user_agrees(run, refused, flag):
    run(f"fit {TINY} {flag} --run_dir a")
    forget_my_code()
    for line in ("fit --ckpt_path", "test --ckpt_path", "fit --print_config --init_from"):
        message = refused(f"{line} a/last.ckpt", code=1)
        for part in (flag.split()[1], "--trust_checkpoint", "--config"):
            assert part in message
    assert not Path("imported").exists()
    for consent in (flag, "--config a/config.yaml", "--trust_checkpoint"):
        run(f"test {consent} --ckpt_path a/last.ckpt")


@pytest.mark.usefixtures("my_code")
def test_replacing_a_checkpoints_code_needs_no_trust(run):
    run(f"fit {TINY} --data.env my_code:make --run_dir a")
    forget_my_code()
    run("test --ckpt_path a/last.ckpt --data.env Pendulum-v1")
    assert not Path("imported").exists()


@pytest.mark.usefixtures("my_code")
def test_no_spelling_in_a_checkpoint_gets_code_imported(run, refused):
    run(f"fit {TINY} --run_dir a")
    for edit in (
        {"trainer": {"callbacks": "my_code.Thing"}},
        {"trainer.profiler": {"class_path": "my_code.Thing"}},
        {"data.buffer": "my_code.Thing"},
        {"data.wrappers+": "my_code.Thing"},
        {"model.encoder": "my_code.Thing"},
        {"data.eval_env": "my_code:Thing", "trust_checkpoint": True},
    ):
        checkpoint = load("a/last.ckpt")
        checkpoint["rl_lightning"]["config"] |= edit
        torch.save(checkpoint, "edited.ckpt")
        assert "my_code" in refused("fit --ckpt_path edited.ckpt", code=1)


@pytest.mark.usefixtures("my_code")
def test_a_users_own_bugs_keep_their_traceback(cli):
    with pytest.raises(ValueError, match="my own bug"):
        cli(f"fit {TINY} {QUIET} --model my_code.Buggy")
    code, _, err = cli(f"fit {TINY} {QUIET} --data.wrappers my_code.Breaks")
    assert code == 1
    assert 'my_code.py", line' in err
    assert "my own bug" in err.splitlines()[-1]


def test_stock_callbacks_and_loggers_go_by_name(cli):
    stock = (
        "--trainer.logger CSVLogger --trainer.logger.save_dir logs --data.val_every 16 --data.val_episodes 1 "
        "--trainer.callbacks+ EarlyStopping --trainer.callbacks.monitor val/return "
        "--trainer.callbacks.mode max --trainer.callbacks.stopping_threshold -1e9"
    )
    assert cli(f"fit {TINY} {stock} --run_dir a")[0] == 0
    assert load("a/last.ckpt")["global_step"] == 16
    assert "val/return" in next(Path("logs").rglob("metrics.csv")).read_text()


def test_a_pickled_encoder_counts_as_foreign_code(run, refused):
    trainer = Trainer(logger=False, enable_checkpointing=False, enable_progress_bar=False)
    model = PPO(encoder=torch.nn.Linear(4, 8), rollout_steps=16, batch_size=16, epochs=1)
    trainer.fit(model, EnvDataModule("CartPole-v1", total_steps=16, val_every=0, test_episodes=2))
    trainer.save_checkpoint("a.ckpt")
    assert "a pickled object" in refused("test --ckpt_path a.ckpt", code=1)
    run("test --ckpt_path a.ckpt --trust_checkpoint")
    assert len(returns("test_episodes.csv")) == 2


def test_an_appended_logger_joins_mlflows(resolved):
    def loggers(flags):
        config = resolved(f"--config ppo/cartpole {flags} --trainer.logger+ CSVLogger --trainer.logger.save_dir a")
        return [each["class_path"].rpartition(".")[2] for each in config["trainer"]["logger"]]

    assert (loggers(""), loggers("--trainer.logger false")) == (["MLflowLogger", "CSVLogger"], ["CSVLogger"])


@pytest.mark.parametrize("flag", ["run_dir", "trainer.default_root_dir"])
def test_a_url_is_no_folder(refused, flag):
    assert "not a URL" in refused(f"fit --config ppo/cartpole --{flag} memory://bucket/a")


def test_help_suits_any_code_page(cli, monkeypatch):
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert cli("fit --model PPO --help")[0] == 0
