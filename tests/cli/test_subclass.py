"""`TrainingCLI`, extended as any LightningCLI is."""

import shlex
from pathlib import Path

import lightning as L
import pytest
import yaml
from lightning.pytorch.callbacks import EarlyStopping

from rl_lightning import PPO, EnvDataModule, TrainingCLI
from rl_lightning.runtime.checkpoint import KEY, read_checkpoint
from tests.probes import Constant

DATA = "--data.env CartPole-v1 --data.total_steps 16 --data.val_episodes 1 --data.test_episodes 1"
QUIET = "--trainer.logger false --trainer.enable_progress_bar false"
RUN = f"--model ppo --model.rollout_steps 8 --model.epochs 1 --model.recurrent true {DATA} {QUIET}"


class Linked(TrainingCLI):
    def add_arguments_to_parser(self, parser):
        parser.add_argument("--horizon", type=int, default=100)
        parser.add_argument("--label", type=str, default="none")
        parser.add_argument("--loud", action="store_true")
        parser.link_arguments("horizon", "model.init_args.gamma", compute_fn=lambda horizon: 1 - 1 / horizon)
        parser.link_arguments("data.total_steps", "data.val_every")
        parser.link_arguments("data.frame_stack", "model.init_args.recurrent_size", apply_on="instantiate")
        parser.add_lightning_class_args(EarlyStopping, "stopping")
        parser.set_defaults({"stopping.monitor": "val/return", "data.num_envs": 2, "trainer.log_every_n_steps": 7})


def run(line, kind=Linked, **arguments):
    return kind(args=shlex.split(line), **arguments)


def test_flags_links_defaults_and_callbacks_reach_the_run():
    cli = run(f"fit {RUN} --horizon 4 --label 010 --loud --stopping.patience 9 --data.frame_stack 3 --run_dir a")
    assert (cli.model.gamma, cli.model.hparams.recurrent_size, cli.datamodule.val_every) == (0.75, 3, 16)
    assert (cli.config.fit.label, cli.config.fit.loud, cli.datamodule.num_envs) == ("010", True, 2)
    assert (cli.trainer.early_stopping_callback.patience, cli.trainer.log_every_n_steps) == (9, 7)
    assert (cli.trainer.num_sanity_val_steps, read_checkpoint("a/last.ckpt")["global_step"]) == (float("inf"), 16)


def test_its_own_flags_are_saved_with_the_run_and_left_out_by_a_parser_that_lacks_them(cli):
    run(f"fit {RUN} --horizon 4 --run_dir a")
    assert yaml.safe_load(Path("a/config.yaml").read_text())["horizon"] == 4
    assert run("fit --ckpt_path a/last.ckpt --data.total_steps 32").model.gamma == 0.75
    assert run(f"test --ckpt_path a/best.ckpt {QUIET}").model.gamma == 0.75
    assert run("fit --ckpt_path a/last.ckpt --data.total_steps 48 --horizon 2").model.gamma == 0.5
    for flags in ("--ckpt_path a/last.ckpt", "--config a/config.yaml"):
        code, out, err = cli(f"fit {flags} --print_config")
        assert (code, "gamma: 0.5" in out, "does not take horizon" in err) == (0, True, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--horizn 4", "Unknown flag --horizn. Did you mean 'horizon'?"),
        ("--horizon far", "horizon must be a whole number, not 'far'."),
        ("--model.gamma 0.5", "model.gamma is computed from other arguments."),
        ("--data.val_every 4", "data.val_every is computed from other arguments."),
        ("--horizon 0", "division by zero"),
    ],
)
def test_its_errors_are_one_line(flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(f"fit {RUN} {flags}")
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_help_lists_its_flags(capsys):
    with pytest.raises(SystemExit, match="0"):
        run("fit --help")
    assert "--horizon" in capsys.readouterr().out


def test_lightnings_hooks_are_called_in_order():
    seen = []

    class Hooked(TrainingCLI):
        def before_instantiate_classes(self):
            self.config.fit.model.init_args.lr = 0.125
            self.config.fit.trainer.max_steps = 8

        def before_fit(self):
            seen.append(self.trainer.global_step)

        def after_fit(self):
            seen.append(self.trainer.global_step)

    assert (run(f"fit {RUN}", Hooked).model.lr, seen) == (0.125, [0, 8])


class OwnPPO(PPO):
    pass


class MyData(EnvDataModule):
    def __init__(self, length: int = 3, **kwargs):
        super().__init__(Constant, env_kwargs={"length": length}, **kwargs)


class MyTrainer(L.Trainer):
    pass


def test_it_takes_classes_defaults_and_run_false():
    marker = L.Callback()
    arguments = {"trainer_defaults": {"max_steps": 8, "callbacks": [marker]}, "seed_everything_default": 5}
    arguments |= {"model_class": OwnPPO, "datamodule_class": MyData, "trainer_class": MyTrainer, "run": False}
    cli = run(f"--model.rollout_steps 8 --data.length 4 --run_dir a {QUIET}", TrainingCLI, **arguments)
    assert (type(cli.model), type(cli.trainer), marker in cli.trainer.callbacks) == (OwnPPO, MyTrainer, True)
    assert not Path("a").exists()
    cli.trainer.fit(cli.model, cli.datamodule)
    assert (cli.trainer.global_step, cli.trainer.callback_metrics["val/length"]) == (8, 4)
    assert read_checkpoint("a/last.ckpt")[KEY]["config"]["seed_everything"] == 5
    for start in ("--config a/config.yaml", "--ckpt_path a/last.ckpt --trust_checkpoint"):
        assert run(start, TrainingCLI, **arguments).datamodule.arguments["env_kwargs"] == {"length": 4}


def test_it_takes_a_dict_or_the_processs_arguments(monkeypatch):
    config = {"model": {"class_path": "OwnPPO", "rollout_steps": 8}, "data": {"env": Constant, "total_steps": 8}}
    cli = TrainingCLI(args={"fit": config | {"trainer.logger": False}})
    assert (type(cli.model), cli.trainer.global_step) == (OwnPPO, 8)
    monkeypatch.setattr("sys.argv", ["train.py", "fit", *shlex.split(RUN)])
    assert TrainingCLI().trainer.global_step == 16


def test_text_reaches_an_env_as_it_was_written():
    written = {"a": "010", "b": "true", "c": "[1]", "d": {"class_path": "my_absent.Thing"}, "e.f": ["1:30", "null"]}
    Path("a.yaml").write_text(yaml.safe_dump({"data": {"env_kwargs": written}}))
    given = run(f"{RUN} --config a.yaml", TrainingCLI, run=False).datamodule.arguments["env_kwargs"]
    assert (given, type(given["a"]), type(given["e.f"][0])) == (written, str, str)


@pytest.mark.parametrize(
    ("callback", "is_trusted"),
    [
        ("EarlyStopping --trainer.callbacks.monitor val/return", True),
        ("lightning.pytorch.callbacks.Timer", True),
        ("ModelCheckpoint", True),
        ("ModelCheckpoint --trainer.callbacks.dirpath elsewhere", False),
        ("LambdaCallback", False),
    ],
)
def test_lightnings_callbacks_are_trusted_unless_they_name_code_or_a_path(cli, callback, is_trusted):
    assert cli(f"fit {RUN} --trainer.callbacks+ {callback} --run_dir a")[0] == 0
    code, _, err = cli("fit --ckpt_path a/last.ckpt --data.total_steps 32")
    assert (code == 0, "--trust_checkpoint" in err) == (is_trusted, not is_trusted)
    assert cli("fit --config a/config.yaml --ckpt_path a/last.ckpt --data.total_steps 32")[0] == 0
