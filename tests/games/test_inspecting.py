"""`check` and `video` on games, and the commands that refuse them."""

import csv
import sys
from functools import partial
from pathlib import Path

import pytest
from gymnasium import spaces

from rl_lightning import ConfigError, EnvError, Game, check, estimate, rollout
from rl_lightning.inspection import trial
from tests.cli.test_check import facts
from tests.games.probes import TICTACTOE, Matrix, PlannedTurns, Unlike, plan
from tests.games.test_acting import KUHN, saved
from tests.runtime.test_video import frames
from tests.support import RECORDED, fit, small

QUIET = "--trainer.logger false"
ZERO_SUM = plan("abab", lambda time, agent: 1.0 if agent == "a" else -1.0)


@pytest.fixture(autouse=True)
def short_trials(monkeypatch):
    monkeypatch.setattr(trial, "_STEPS", 40)


def test_check_gives_each_agents_return_and_the_algorithm_that_fits():
    report = check(partial(PlannedTurns, ZERO_SUM), game=Game(sides=["a", "b"]))
    assert facts(report).items() >= {
        ("Game", "the agents take turns, and each earns its own"),
        ("Sides", "a (a); b (b)"),
        ("Random return", "a 4 ± 0; b -4 ± 0"),
    }
    assert facts(report)["Rewards"].startswith("from -2 to 2")
    assert (report.algorithms, report.faults, report.notes) == (["PPO"], [], [])


def test_check_looks_only_at_the_agent_that_moves():
    own = spaces.Box(5, 5, (1,)), spaces.Discrete(4)
    shown = facts(check(partial(Unlike, dict.fromkeys("abc", own), told="abc")))
    assert "always 5" in shown["observation"]
    assert shown["Masks"] == "75% of choices are legal"


def test_check_tells_rivals_that_were_taken_for_a_team_the_mend():
    (fault,) = check(Matrix).faults
    assert "Set team_reward to own" in fault
    assert facts(check(Matrix, team_reward="own"))["Game"] == "the agents move at once, and each earns its own"


class NeverPays(PlannedTurns):
    def _accumulate_rewards(self):
        pass


class PaysAgain(PlannedTurns):
    def step(self, action):
        before = self._cumulative_rewards[agent := self.agent_selection]
        super().step(action)
        if action is not None:
            self._cumulative_rewards[agent] += before


class WipesLate(PlannedTurns):
    def step(self, action):
        agent = self.agent_selection
        super().step(action)
        if action is not None:
            self._cumulative_rewards[agent] = 0.0


class PlaysOnWhenDead(PlannedTurns):
    def step(self, action):
        super().step(action + 0)


class SharesItsList(PlannedTurns):
    def reset(self, seed=None, options=None):
        super().reset(seed)
        self.agents = self.possible_agents


class KeepsNoInfos(PlannedTurns):
    def begin(self):
        super().begin()
        del self.infos


class NeverRetires(PlannedTurns):
    def _was_dead_step(self, action):
        pass


@pytest.mark.parametrize(
    ("env", "arguments", "mend"),
    [
        (NeverPays, {}, "self._accumulate_rewards()"),
        (PaysAgain, {}, "self._cumulative_rewards[self.agent_selection] to 0"),
        (NeverRetires, {}, "self._was_dead_step"),
        (PlannedTurns, {"game": Game(frozen={"c": "random"})}, "game.frozen names 'c'"),
        (PlannedTurns, {"demonstrations": RECORDED / "pendulum-v0"}, "Leave out the demonstrations"),
    ],
    ids=["never pays", "pays again", "no dead steps", "frozen", "demonstrations"],
)
def test_check_names_what_is_wrong_with_a_game(env, arguments, mend):
    (fault,) = check(partial(env, ZERO_SUM), **arguments).faults
    assert mend in fault


@pytest.mark.parametrize("env", [NeverPays, PaysAgain])
def test_a_fit_refuses_an_env_whose_last_pays_wrongly(env):
    with pytest.raises(EnvError, match=r"last\(\) (never )?pays"):
        fit(small("ppo"), partial(env, ZERO_SUM), 64)


@pytest.mark.parametrize(
    ("env", "mend"),
    [
        (WipesLate, r"to 0 before self._accumulate_rewards"),
        (PlaysOnWhenDead, r"step\(None\) failed for '.'.*_was_dead_step"),
        (SharesItsList, "set self.agents to a copy"),
        (KeepsNoInfos, "has no infos"),
    ],
)
def test_a_slip_in_an_envs_bookkeeping_is_named(env, mend):
    last_move_wins = plan("aba", lambda time, agent: (time == 2) * (1.0 if agent == "a" else -1.0))
    with pytest.raises(EnvError, match=mend):
        fit(small("ppo"), partial(env, last_move_wins), 64)


def test_a_video_shows_each_move_of_a_board_game(cli):
    saved(TICTACTOE, env_kwargs={"screen_height": 240})
    code, _, err = cli(f"test --ckpt_path game.ckpt --trust_checkpoint --video --data.test_episodes 1 {QUIET}")
    assert code == 0, err
    film = frames(*Path("videos").iterdir()).astype(int)
    first = next(csv.DictReader(Path("test_episodes.csv").read_text().splitlines()))
    assert len(film) == float(first["length"]) + 1
    assert (abs(film[1:] - film[:-1]).max((1, 2, 3)) > 100).all()


def test_what_is_for_one_agent_refuses_a_game_by_name(refused):
    saved(KUHN)
    assert "collect cannot record a game" in refused("collect --ckpt_path game.ckpt --output played")
    assert "OpenSpiel draws no pictures" in refused(f"test --ckpt_path game.ckpt --video {QUIET}")
    with pytest.raises(ConfigError, match="The teacher is a game's policy"):
        fit(small("distillation", teacher="game.ckpt"), "CartPole-v1", 8)
    with pytest.raises(ConfigError, match="plays a game"):
        estimate("game.ckpt", RECORDED / "pendulum-v0")


def test_a_missing_openspiel_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyspiel", None)
    monkeypatch.delitem(sys.modules, "rl_lightning.envs.games.openspiel", raising=False)
    with pytest.raises(ConfigError, match=r"pip install '.\[openspiel\]'"):
        rollout(KUHN, "random")
