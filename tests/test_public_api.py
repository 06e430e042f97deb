"""What a release offers stays. `frozen/VERSION/api.txt` has a line for each name, argument and flag of it."""

import inspect
import re

import gymnasium as gym
import pytest

import rl_lightning
from rl_lightning import ALGORITHMS
from tests.conftest import ROOT
from tests.support import SMALL

COMMANDS = ("fit", "validate", "test", "sweep", "report", "export", "collect", "sync")
# Defaults that now depend on the run. CHANGELOG.md has their upgrade steps.
NOW_NONE = r"(Buffer\(\d: (?:capacity|storage_unit)|demo_test_fraction|DQN\(target_update_every"
NOW_NONE += r"|eval_deterministic|team_reward|\bPPO\((?:entropy_coef|lr_schedule)"
NOW_NONE += r"|rollout\(deterministic|\b(?:A2C|PPO|DQN|ActorCritic)\(hidden_sizes)=.*\)"
NOW_AUTO = r"(normalize_(?:observations|rewards))=False"


def arguments(name, function):
    """Each argument with its default, and its place if it can be passed by position."""
    owners = function.__mro__ if inspect.isclass(function) else [function]
    seen = set()
    for owner in owners:
        parameters = inspect.signature(owner).parameters.values()
        for place, each in enumerate(parameters):
            if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL) and each.name not in seen:
                seen.add(each.name)
                position = f"{place}: " if each.kind is each.POSITIONAL_OR_KEYWORD and owner is function else ""
                default = "" if each.default is each.empty else f"={getattr(each.default, '__name__', each.default)!r}"
                yield f"{name}({position}{each.name}{default})"
        if not any(each.kind is each.VAR_KEYWORD for each in parameters):
            return


def python_api():
    for name in rl_lightning.__all__:
        yield name
        public = getattr(rl_lightning, name)
        if name != "Tensors" and not (inspect.isclass(public) and issubclass(public, Exception)):
            yield from arguments(name, public)


def flags(cli):
    for command in COMMANDS:
        code, out, err = cli(f"{command} --help")
        assert code == 0, err
        yield from (f"{command} {flag}" for flag in re.findall(r"^  (?:-\w[^,\n]*, )?(--[\w.]+)", out, re.MULTILINE))


@pytest.mark.parametrize("path", sorted(ROOT.glob("tests/frozen/*/api.txt")), ids=lambda path: path.parent.name)
def test_released_names_arguments_and_flags_stay(path, cli):
    released = re.sub(NOW_NONE, r"\1=None)", re.sub(NOW_AUTO, r"\1='auto'", path.read_text()))
    assert set(released.splitlines()) - {*python_api(), *flags(cli)} == set()


def test_the_python_example():
    observation, _ = gym.make("CartPole-v1").reset(seed=0)
    (example,) = re.findall("```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    exec(example.replace("100_000", "32_000"), names := {"observation": observation})
    assert names["action"] in gym.spaces.Discrete(2)
    assert list(names["trainer"].callback_metrics) == ["test/return", "test/return_std", "test/length"]
    assert names["trainer"].callback_metrics["test/return"] > 60


@pytest.mark.parametrize("name", sorted(set(rl_lightning.__all__) - {"Tensors"}))
def test_every_public_name_is_what_it_says(name):
    assert getattr(rl_lightning, name).__name__ == name


def test_the_shared_tests_cover_every_algorithm():
    assert SMALL.keys() == ALGORITHMS.keys()
