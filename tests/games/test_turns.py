"""What an env's moves, rewards and endings become, before anything learns from them."""

import warnings
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

from rl_lightning import A2C, DQN, PPO, QMIX, ConfigError, EnvError, make_policy
from rl_lightning.envs.games.game_env import GameEnv, Outcome
from rl_lightning.envs.making import EnvRecipe
from tests.games.probes import TICTACTOE, Matrix, PlannedTogether, PlannedTurns, Step, Unlike, plan, tug
from tests.probes import UNIT, small_hunt
from tests.support import fit

AABA = plan("aaba", lambda time, agent: 10.0**time * (1 if agent == "a" else 2))
BOTH_END = dict.fromkeys("ab", "terminated")


def play(env, moves, agents=2):
    """Each step's mover, and all the steps' outcomes. Every slot is given the move."""
    observation, _ = env.reset(seed=0)
    movers, infos = [], []
    for count, move in enumerate(moves, 1):
        movers.append(np.flatnonzero(observation["alive"]).tolist())
        observation, _, terminated, truncated, info = env.step((np.full(agents, move),))
        assert (terminated or truncated) == (count == len(moves))
        infos.append(info)
    return movers, Outcome.of(infos), observation


def test_five_moves_of_tic_tac_toe_are_five_steps_and_two_dead_ones(monkeypatch):
    env, sent = EnvRecipe(TICTACTOE).make(), []
    step = env.env.step
    monkeypatch.setattr(env.env, "step", lambda action: sent.append(action) or step(action))
    movers, outcome, _ = play(env, [0, 3, 1, 4, 2])
    assert sent == [0, 3, 1, 4, 2, None, None]
    assert movers == [[0], [1], [0], [1], [0]]
    assert outcome.reward.tolist() == [[0, 0]] * 4 + [[1, -1]]
    assert outcome.terminated.tolist() == [[False, False]] * 4 + [[True, True]]
    assert outcome.first.sum(1).tolist() == [1, 1, 0, 0, 0]


def test_an_illegal_move_sets_both_flags_and_termination_wins():
    _, outcome, _ = play(EnvRecipe(TICTACTOE).make(), [0, 0])
    assert outcome.total[-1].tolist() == [0, -1]
    assert outcome.terminated[-1].all()
    assert not outcome.truncated.any()


def test_a_reward_is_counted_once_though_its_player_waits_or_never_moves():
    steps = [Step(movers, pay | {"c": 5.0}, ends and ends | {"c": "terminated"}) for movers, pay, ends in AABA]
    movers, outcome, _ = play(GameEnv(PlannedTurns(steps, "abc")), [0] * 4, agents=3)
    assert movers == [[0], [0], [1], [0]]
    assert outcome.total[-1].tolist() == outcome.reward.sum(0).tolist() == [1111, 2222, 20]
    assert outcome.terminated[-1].tolist() == [True, True, False]


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_an_env_that_takes_no_dead_steps_still_pays_and_ends_its_agents(ending):
    class Hasty(PlannedTurns):
        def step(self, action):
            super().step(action)
            self.agents = self.agents * (self.time < 2)

    _, outcome, last = play(GameEnv(Hasty(plan("ab", lambda time, agent: 1.0, ending))), [0, 0])
    assert outcome.total[-1].tolist() == [2, 2]
    assert getattr(outcome, ending)[-1].all()
    assert last["own"][:, 1].tolist() == [2 * (ending == "truncated")] * 2


def test_an_env_that_selects_a_finished_agent_for_ever_is_refused():
    class Stuck(PlannedTurns):
        def _was_dead_step(self, action):
            pass

    with pytest.raises(EnvError, match="selected though it has finished"):
        play(GameEnv(Stuck(plan("ab"))), [0, 0])


def test_a_repeated_action_stops_where_an_agent_leaves_so_that_its_last_observation_is_kept():
    steps = [Step("ab", {"a": 1.0, "b": 2.0}, {}), Step("ab", {"a": 1.0, "b": 2.0}, {"b": "truncated"})]
    steps += plan("aaa", lambda time, agent: 1.0)
    env = EnvRecipe(partial(PlannedTogether, steps), action_repeat=3, team_reward="own").make()
    env.reset(seed=0)
    observation, *_, info = env.step((np.zeros(2, int),))
    assert observation["own"][1, 1:].tolist() == [2, 1]
    assert observation["alive"].tolist() == [True, False]
    assert Outcome.of([info]).reward.tolist() == [[2, 4]]
    assert Outcome.of([env.step((np.zeros(2, int),))[-1]]).total.tolist() == [[5, 4]]
    with pytest.raises(ConfigError, match="action_repeat would make one player's move for the next"):
        EnvRecipe(TICTACTOE, action_repeat=2).make()


def test_a_masked_agent_may_run_out_of_time_while_an_unmasked_one_plays_on():
    class Partly(PlannedTogether):
        def step(self, actions):
            *answer, infos = super().step(actions)
            return *answer, infos | ({"b": {"action_mask": [self.time < 2, 0]}} if "b" in infos else {})

        def reset(self, seed=None, options=None):
            return super().reset(seed)[0], {"b": {"action_mask": [1, 0]}}

    steps = [Step("ab", {}, {}), Step("ab", {}, {"b": "truncated"}), *plan("a")]
    (env := GameEnv(Partly(steps))).reset(seed=0)
    masks = [env.step((np.zeros(2, int),))[0]["action_mask"].tolist() for _ in range(2)]
    assert masks == [[True, True, True, False], [True] * 4]


@pytest.mark.parametrize("told", ["a", "b"])
def test_only_some_players_need_have_masks_in_their_infos(told):
    env = partial(Unlike, dict.fromkeys("ab", (UNIT, spaces.Discrete(2))), told=told)
    fit(model := PPO(rollout_steps=16, epochs=1, hidden_sizes=[4]), env, 16)
    seen = np.zeros(1, np.float32)
    assert [model.policy.act({told: seen}, {told: np.eye(2)[move]})[told] for move in range(2)] == [0, 1]
    with pytest.raises(ConfigError, match="trained with action masks"):
        model.policy.act({told: seen})


def as_a_team(env, episodes):
    joint, rng = EnvRecipe(env).make(), np.random.default_rng(0)
    for seed in range(episodes):
        joint.reset(seed=seed)
        while not any(joint.step((rng.integers(joint.team.sizes[0], size=len(joint.team)),))[2:4]):
            pass


LAST_ONE_STANDING = [Step("ab", {"a": 0.0, "b": -1.0}, {"b": "terminated"}), *plan("a", lambda time, agent: 1.0)]


@pytest.mark.parametrize("env", [Matrix, tug, partial(tug, 1000), partial(PlannedTogether, LAST_ONE_STANDING)])
def test_rewards_that_cancel_are_never_summed_in_silence(env):
    with pytest.raises(EnvError, match=r"rewards cancel.*Set team_reward to own"):
        fit(PPO(rollout_steps=64, epochs=1), env, 64)


def test_rewards_that_cancel_are_summed_when_asked():
    trainer = fit(PPO(rollout_steps=16, epochs=1), Matrix, 16, team_reward="sum")
    assert trainer.callback_metrics["train/return"] == 0


@pytest.mark.parametrize("env", [partial(Matrix, [[3]], [[-1]]), "mpe2.simple_tag_v4:parallel_env"])
def test_opposed_rewards_are_warned_of(env):
    with pytest.warns(UserWarning, match="Some agents lose whenever others gain"):
        as_a_team(env, 30)


@pytest.mark.parametrize(
    "env",
    [
        small_hunt,
        "mpe2.simple_spread_v4:parallel_env",
        partial(Matrix, [[1, -1], [-1, 1]], [[1, -1], [-1, 1]]),
        # One agent gains a point and loses it again.
        partial(PlannedTogether, [Step("ab", {"a": 1.0, "b": 0.0}, {}), Step("ab", {"a": -1.0, "b": 0.0}, BOTH_END)]),
    ],
)
def test_a_true_team_is_left_alone(env):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*team")
        as_a_team(env, 5)


@pytest.mark.parametrize("algorithm", [A2C, DQN, QMIX])
@pytest.mark.parametrize("data", [{"env": partial(PlannedTurns, AABA)}, {"env": Matrix, "team_reward": "own"}])
def test_an_algorithm_that_cannot_play_says_which_one_can(algorithm, data):
    with pytest.raises(ConfigError, match=f"{algorithm.__name__} cannot learn a game.*Use PPO"):
        fit(algorithm(), total_steps=16, **data)


def test_a_central_critic_is_refused():
    with pytest.raises(ConfigError, match="central_critic values a team's return"):
        make_policy("ppo", partial(PlannedTurns, AABA), central_critic=True)


def test_pettingzoos_registry_makes_a_game():
    env = EnvRecipe("pettingzoo:make", {"env_type": "aec", "id": "classic/tictactoe-v3"}).make()
    assert env.team.rules == (True, False, False, ())


@pytest.mark.parametrize(
    ("recipe", "mend"),
    [
        (EnvRecipe("pettingzoo:make", {"env_type": "aec", "id": "classic/tic"}), r"\. pettingzoo.pprint_registry"),
        (EnvRecipe("classic/tictactoe-v3"), "write pettingzoo:make"),
        (EnvRecipe("pettingzoo.classic:tictactoe_v3"), "write pettingzoo:make"),
        (EnvRecipe(TICTACTOE, wrappers=["gymnasium.wrappers:FlattenObservation"]), "take one agent's env"),
    ],
)
def test_a_pettingzoo_env_that_cannot_be_made_is_refused(recipe, mend):
    with pytest.raises(ConfigError, match=mend):
        recipe.make()
