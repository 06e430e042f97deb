"""`check` says how an env or a dataset will be read, and its command works."""

import numpy as np
import pytest

from rl_lightning import EnvDataModule, check
from tests.policies.test_scaling import Valve
from tests.probes import Constant, Counter, small_hunt
from tests.support import RECORDED


def facts(report):
    (only,) = report.sections.values()
    return only


def test_it_gives_known_answers():
    report = check(Constant, env_kwargs={"length": 50, "continuous": True})
    assert facts(report).items() >= {
        ("observation", "vector [1], read as numbers; always 1"),
        ("Episodes", "20 of 50 steps; 0 terminated, 20 truncated"),
        ("Random return", "50 ± 0"),
        ("Seeds", "a seed repeats, so a resume will be exact"),
    }
    assert set(report.algorithms) == {"A2C", "PPO", "SAC", "TD3", "DDPG", "TQC", "XQC", "DreamerV3", "TDMPC", "TDMPC2"}
    assert report.faults == report.notes == []


def test_it_shows_scales_flags_and_masks():
    valve, counter, team = (facts(check(env, num_envs=8)) for env in (Valve, Counter, small_hunt))
    assert valve["observation"].endswith("standardised")
    assert valve["Rewards"].endswith("divided by 1,000 for learning")
    assert (counter["Success"], counter["Info"]) == (
        "100% of random episodes",
        "cost, is_success, nested.depth (for info_metrics)",
    )
    assert "of choices are legal" in team["Masks"]


def test_short_episodes_of_many_envs_do_not_bias_the_return():
    shown = facts(check("CartPole-v1", native_vector=True, num_envs=256))["Random return"]
    assert 19 < float(shown.split()[0]) < 25


class Noisy(Constant):
    def step(self, action):
        return np.float32([np.random.default_rng().random()]), *super().step(action)[1:]


class Keyed(Constant):
    def __init__(self, api_key):
        super().__init__()


class Broken(Constant):
    def step(self, action):
        return np.float32([np.nan if self.time == 3 else 0]), *super().step(action)[1:]


def test_an_env_that_does_not_repeat_is_no_fault():
    report = check(EnvDataModule(lambda: Noisy(), num_envs=8))
    assert "will not be exact" in facts(report)["Seeds"]
    assert (report.faults, report.command[:14]) == ([], "make_trainer()")


@pytest.mark.parametrize(
    ("flags", "fault"),
    [
        (f"--data.env {__name__}:Broken", "observation[0] is nan"),
        ("--data.env CartPole-v1 --data.num_envs 8 --data.eval_env Acrobot-v1", "envs differ"),
        ("--data.demonstrations ./absent", "absent"),
    ],
)
def test_a_fault_is_named_and_sets_the_exit_code(flags, fault, cli):
    code, out, _ = cli(f"check {flags}")
    assert code == 1
    assert fault in out.partition("Fault: ")[2]
    assert "Start from" not in out


def test_it_knows_what_a_resume_and_a_validation_will_meet():
    assert "depends on earlier ones" in facts(check(Counter, num_envs=8))["Seeds"]
    env = Constant(length=50)
    assert "same env object" in check(lambda: env).faults[0]


def test_its_command_holds_no_secret():
    assert "sk-12345" not in check(f"{__name__}:Keyed", env_kwargs={"api_key": "sk-12345"}, num_envs=8).command


def test_its_command_starts_the_run(cli):
    code, out, _ = cli(f"""check --data.env {__name__}:Constant --data.env_kwargs '{{ending: "it is"}}'""")
    command = out.splitlines()[-1].removeprefix("  rl-lightning ")
    assert (code, "No episode ended" in out) == (0, True)
    assert "ending: it is" in cli(f"{command} --print_config")[1]


def test_a_dataset():
    report = check(demonstrations=RECORDED / "pendulum-v0")
    assert facts(report)["observation"].startswith("vector [3], read as numbers; from")
    assert (report.algorithms[0], "PPO" in report.algorithms) == ("IQL", False)
