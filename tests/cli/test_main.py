import subprocess
import sys

import pytest

from rl_lightning import ALGORITHMS, __version__
from rl_lightning.cli.presets import presets


def test_version_presets_and_help_answer_without_torch():
    script = (
        "import runpy, sys\n"
        "for sys.argv[1:] in (['--version'], ['presets'], ['--help']):\n"
        "    runpy.run_module('rl_lightning', run_name='__main__')\n"
        "assert 'torch' not in sys.modules"
    )
    out = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert out.startswith(f"rl-lightning {__version__}\n")
    assert "usage: rl-lightning COMMAND" in out


def test_presets_are_listed_with_their_descriptions(cli):
    listed = dict(line.split(maxsplit=1) for line in cli("presets")[1].splitlines())
    assert listed.keys() == presets().keys()
    assert presets()["ppo/cartpole"].read_text().startswith(f"# {listed['ppo/cartpole']}\n")


@pytest.mark.parametrize("preset", presets())
def test_each_preset_names_its_folders_algorithm(resolved, preset):
    assert resolved(f"--config {preset}")["model"]["class_path"] == ALGORITHMS[preset.partition("/")[0]]


@pytest.mark.parametrize("name", ALGORITHMS)
def test_each_algorithm_goes_by_its_folders_name(resolved, name):
    assert resolved(f"--model {name}")["model"]["class_path"] == ALGORITHMS[name]


@pytest.mark.parametrize("flags", ["--model sac --help", "-h --config ppo/cartpole --model sac"])
def test_help_lists_the_chosen_algorithms_arguments(cli, flags):
    code, out, _ = cli(f"fit {flags}")
    assert code == 0
    for flag in ("--model.tau", "--data.env_kwargs", "--trainer.max_time", "--run_dir", "--init_from"):
        assert flag in out


@pytest.mark.parametrize(
    ("flags", "listed"),
    [
        ("--model.help SAC", "--model.tau"),
        ("--data.buffer.help PrioritizedReplayBuffer", "--data.buffer.alpha"),
        ("--trainer.callbacks.help EarlyStopping", "--trainer.callbacks.patience"),
        ("--resources.help", "--resources.num_gpus"),
    ],
)
def test_help_for_one_class(cli, flags, listed):
    code, out, _ = cli(f"fit {flags}")
    assert code == 0
    assert listed in out
    assert "--data.env" not in out


CARTPOLE = "fit --model PPO --data.env CartPole-v1"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fti", "Did you mean 'fit'?"),
        ("fit ppo/cartpole", "--config ppo/cartpole"),
        ("fit --config", "--config needs a preset's name"),
        ("fit --config ppo/cartpol", "Did you mean 'ppo/cartpole'?"),
        ("fit --config absent.yaml", "'absent.yaml' is neither a file nor a preset"),
        ("fit --data.env CartPole-v1", "Add --model (one of a2c,"),
        ("fit --model.lr 0.1 --data.env CartPole-v1", "Add --model"),
        ("fit --model PPO", "Add --data.env"),
        ("fit --model", "--model needs a value"),
        ("fit --model PP0", "Did you mean 'ppo'?"),
        ("fit --model my_absent.Thing", "Cannot import 'my_absent'"),
        ("fit --model collections.Counter", "must be a subclass of Algorithm"),
        ("fit --model PPO --env CartPole-v1", "Unknown flag --env. Did you mean 'data.env'?"),
        ("fit --model PPO --data.env CartPol-v1", "Did you mean 'CartPole-v1'?"),
        ("test --config ppo/cartpole", "Add --ckpt_path"),
        (f"{CARTPOLE} --model.gama 0.9", "Unknown flag --model.gama. Did you mean 'gamma'?"),
        (f"{CARTPOLE} --seed 1", "Did you mean 'seed_everything'?"),
        (f"{CARTPOLE} --trainer.max_st 5", "Unknown flag --trainer.max_st."),
        (f"{CARTPOLE} --model.gamma high", "model.gamma must be a number, not 'high'."),
        (f"{CARTPOLE} --model.gamma 1.5", "gamma must be between 0 and 1, not 1.5."),
        (f"{CARTPOLE} --model.compile maybe", "model.compile must be"),
        (f"{CARTPOLE} --data.num_envs 2.5", "data.num_envs must be a whole number, not '2.5'."),
        (f"{CARTPOLE} --data.num_envs 1e9", "num_envs must be at most"),
        (f"{CARTPOLE} --data.num_envs", "--data.num_envs needs a value: a whole number."),
        (f"{CARTPOLE} --data.env_kwargs '{{g: 1'", "data.env_kwargs must be a mapping"),
        (f"{CARTPOLE} --data CartPole-v1", "data is a section"),
        (f"{CARTPOLE} --data.buffer.storage_unit episode", "Did you mean 'episodes'?"),
        (f"{CARTPOLE} --seed_everything -1", "seed_everything must be a whole number of at least 0"),
        (f"{CARTPOLE} --trainer.accelerator abacus", "abacus"),
        (f"{CARTPOLE} --trainer.callbacks EarlyStopping", "Add --trainer.callbacks.0.monitor"),
        (f"{CARTPOLE} --init_from a.ckpt --ckpt_path b.ckpt", "without --ckpt_path"),
        ("fit --model TD3 --data.env CartPole-v1", "TD3 chooses continuous actions"),
    ],
)
def test_bad_input_gets_one_line_and_creates_nothing(refused, line, message):
    assert message in refused(line)


def test_a_missing_checkpoint_is_named(refused):
    assert "absent.ckpt" in refused("test --ckpt_path absent.ckpt", code=1)
