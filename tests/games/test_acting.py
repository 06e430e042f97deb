"""A game's policy in loops of the user's own, and in `rollout`."""

from functools import partial

import numpy as np
import pyspiel
import pytest
import torch
from gymnasium import spaces
from pettingzoo.classic import tictactoe_v3

from rl_lightning import ConfigError, Game, load_policy, make_policy, rollout
from tests.envs.test_multi_agent import HYBRID, Shifts
from tests.games.probes import (
    TICTACTOE,
    UNLIKE_SIDES,
    Alternating,
    Matrix,
    PlannedTogether,
    PlannedTurns,
    Secrets,
    Unlike,
    plan,
    rock,
    tug,
    unlike,
)
from tests.shipping.test_onnx import shaken
from tests.support import fit, small

KUHN = "openspiel/kuhn_poker"
# The first player holds the queen.
QUEEN = {"observation": np.float32([1, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0]), "action_mask": np.ones(2, np.int8)}
LINE = spaces.Box(-1, 1, (2,))
REMEMBERS = {"recurrent": True, "recurrent_size": 4}


def saved(env, steps=0, model=None, **data):
    """The Trainer, whose shaken policy is in game.ckpt."""
    trainer = fit(small("ppo", **model or {}), env, steps, **{"num_envs": 2} | data)
    shaken(trainer.lightning_module.policy)
    trainer.save_checkpoint("game.ckpt")
    return trainer


def loaded(*args, **kwargs):
    saved(*args, **kwargs)
    return load_policy("game.ckpt")


def with_chances(policy, chances):
    """Whatever it observes."""
    *_, output = (each for each in policy.sides[0].policy.network.actor.modules() if isinstance(each, torch.nn.Linear))
    output.weight.data.zero_()
    output.bias.data.copy_(torch.tensor(chances).log())
    return policy


def play(env, policy, seed):
    """PettingZoo's usual loop. Returns each decision's agent, observation and action."""
    env.reset(seed=seed)
    policy.reset()
    decisions = []
    for agent in env.agent_iter():
        observation, _, terminated, truncated, info = env.last()
        action = None
        if not (terminated or truncated):
            action = policy.act({agent: observation}, info.get("action_mask"), deterministic=True)[agent]
            decisions.append((agent, observation, action))
        env.step(action)
    return decisions


class Steering(Secrets):
    """The return tells every action."""

    def action_space(self, agent):
        return LINE

    def move(self, agent, action):
        return {agent: float(action.sum()) * self.time}, super().move(agent, 0)[1]


def test_each_player_has_its_own_memory_and_frames_and_plays_as_it_is_evaluated():
    data = {"frame_stack": 2, "eval_deterministic": True, "test_episodes": 3, "game": Game(opponents=["self"])}
    trainer, policy = saved(Steering, model=REMEMBERS, **data), load_policy("game.ckpt")
    trainer.test(trainer.lightning_module, trainer.datamodule, verbose=False)
    alone = load_policy("game.ckpt").sides[0].policy
    for episode in trainer.lightning_module.episodes:
        decisions = enumerate(play(Steering(), policy, episode["seed"]), 1)
        own = [(time, seen, action) for time, (agent, seen, action) in decisions if agent == episode["seat"]]
        assert sum(time * action.sum() for time, _, action in own) == pytest.approx(episode["return"], abs=1e-4)
        total = rollout(Steering, policy, seed=episode["seed"], deterministic=True).total
        assert total[episode["seat"]] == pytest.approx(episode["return"], abs=1e-4)
        alone.reset()
        for _, seen, action in own:
            (wanted,) = alone.act({"own": seen, "agent": int(episode["seat"][-1])})
            assert action == pytest.approx(wanted.clip(-1, 1), abs=1e-5)


def test_a_batch_of_games_is_played_as_each_is_alone():
    policy = loaded(Steering, model=REMEMBERS, frame_stack=2)
    games = [play(Steering(), policy, seed) for seed in range(3)]
    policy.reset()
    for first in (None, [True] * 3):
        for time, decisions in enumerate(zip(*games, strict=True)):
            seen = [{agent: observation} for agent, observation, _ in decisions]
            actions = policy.act_batch(seen, deterministic=True, first=None if time else first)
            assert actions == [{agent: pytest.approx(action, abs=1e-5)} for agent, _, action in decisions]


def test_it_draws_where_information_is_hidden_and_takes_its_best_move_where_none_is():
    poker = with_chances(make_policy("ppo", KUHN), [0.7, 0.3])
    for seed in (None, 0):
        poker.reset(seed)
        bets = [each["player_0"] for each in poker.act_batch([{"player_0": QUEEN}] * 1000)]
        assert np.mean(bets) == pytest.approx(0.3, abs=0.05)
    assert not any(each["player_0"] for each in poker.act_batch([{"player_0": QUEEN}] * 50, deterministic=True))
    board = with_chances(make_policy("ppo", TICTACTOE), np.float32([5, 4, 3, 2, 9, 8, 1, 7, 6]))
    assert [[*each.values()] for each in rollout(tictactoe_v3.env(), board).actions[:4]] == [[4], [5], [7], [8]]
    drawn = {str(rollout(TICTACTOE, board, 3, seed=seed, deterministic=False).actions) for seed in range(3)}
    assert len(drawn) > 1


def test_a_seed_repeats_the_draws_beside_any_other_games_and_leaves_the_global_generator_alone():
    policy, before = make_policy("ppo", KUHN), torch.get_rng_state()

    def moves(seeds):
        policy.reset(seeds)
        steps = [policy.act_batch([{"player_0": QUEEN}] * len(seeds)) for _ in range(20)]
        return [[step[row]["player_0"] for step in steps] for row in range(len(seeds))]

    first, second = moves([1, 2])
    assert moves([2]) == [second] != [first]
    assert torch.equal(torch.get_rng_state(), before)
    policy.reset([1, 2])
    with pytest.raises(ConfigError, match="2 seeds for 1 observations"):
        policy.act({"player_0": QUEEN})


def test_openspiels_own_loop_gives_the_mask_apart():
    policy, state = loaded("openspiel/leduc_poker"), pyspiel.load_game("leduc_poker").new_initial_state()
    while not state.is_terminal():
        if state.is_chance_node():
            state.apply_action(state.legal_actions()[0])
            continue
        agent, mask = f"player_{state.current_player()}", state.legal_actions_mask()
        seen = {agent: {"observation": state.information_state_tensor()}}
        chances = policy.probabilities_of(seen, mask)
        assert np.flatnonzero(chances[state.current_player()]).tolist() == state.legal_actions()
        assert np.isnan(chances[1 - state.current_player()]).all()
        state.apply_action_with_legality_check(policy.act(seen, mask)[agent])


def test_a_bare_mask_is_the_movers_even_if_it_has_a_flag_for_each_agent():
    policy, seen = make_policy("ppo", KUHN), {"player_1": {"observation": QUEEN["observation"]}}
    for seed in (None, 0):
        policy.reset(seed)
        actions = policy.act_batch([seen] * 40, np.tile([[0, 1], [1, 0]], (20, 1)))
        assert actions == [{"player_1": 1}, {"player_1": 0}] * 20
    assert policy.act(seen, [0, 1]) == policy.act(seen, {"player_1": [0, 1]}) == {"player_1": 1}


def test_a_question_that_is_put_wrongly_is_told_the_mend():
    policy, unmasked = make_policy("ppo", KUHN), {"player_0": {"observation": QUEEN["observation"]}}
    for observation, message in [
        (QUEEN, r"as in act\({'player_0': observation}\)"),
        (QUEEN["observation"], "must be told who observes"),
        ({0: QUEEN}, "Its agents are 'player_0', 'player_1'"),
        ({"player_0": QUEEN, "player_1": QUEEN}, "only the one that is to move"),
        (unmasked, "Pass action_mask"),
        ({"player_1": QUEEN | {"action_mask": np.zeros(2, np.int8)}}, "player_1 has no legal move.*with None"),
    ]:
        with pytest.raises(ConfigError, match=message):
            policy.act(observation)
    with pytest.raises(ConfigError, match="Pass action_mask"):
        policy.act_batch([{"player_0": QUEEN}, unmasked])
    for env in ("CartPole-v1", Matrix):
        with pytest.raises(ConfigError, match="take turns only in the policy's env"):
            rollout(env, policy)


def test_unlike_sides_answer_in_their_own_terms():
    policy = loaded(unlike, game=Game(sides=UNLIKE_SIDES))
    played = rollout(unlike(), policy, seed=0)
    assert played.total == dict.fromkeys(policy.spaces.team.agents, 2)
    pilot, scout, eye, _, smith = played.observations[:5]
    assert policy.act(pilot)["pilot"].shape == (2,)
    with pytest.raises(ConfigError, match="Pass action_mask"):
        policy.act({"scout_0": {key: scout["scout_0"][key] for key in ("at", "mode")}})
    chances = policy.probabilities_of(scout)[1]
    assert (chances[:5] > 0).tolist() == [*scout["scout_0"]["action_mask"], 0, 0]
    assert policy.log_prob_of(scout, {"scout_0": chances[:5].argmin()})[1] == -np.inf
    each = [np.exp(policy.log_prob_of(eye, {"eye": choice})[2]) for choice in range(2, 7)]
    assert each == pytest.approx(policy.probabilities_of(eye)[2, :5])
    assert sum(each) == pytest.approx(1)
    assert np.isfinite(policy.value_of(smith)).tolist() == [False] * 4 + [True]


@pytest.mark.parametrize("data", [{}, {"game": Game(sides=["a", "b", "c"])}], ids=["team", "game"])
def test_the_padding_of_an_action_adds_nothing_to_its_log_probability(data):
    policy, seen = loaded(partial(Shifts, actions=HYBRID), **data), {"b": np.float32([1])}
    actions = [{"b": np.array([first, second])} for first in range(2) for second in range(4)]
    assert np.exp(policy.log_prob_of([seen] * 8, actions)[:, 1]).sum() == pytest.approx(1)


def test_an_agent_that_was_always_frozen_is_refused():
    policy = loaded(Matrix, 16, game=Game(frozen={"right": rock}))
    seen = np.ones(1, np.float32)
    assert list(make_policy("ppo", Matrix, ckpt_path="game.ckpt").act({"left": seen})) == ["left"]
    for ask in (policy.act, policy.value_of, lambda _: rollout(Matrix, policy)):
        with pytest.raises(ConfigError, match="never learned to play right"):
            ask({"right": seen})


def test_agents_that_remember_and_move_at_once_cannot_be_asked_in_turn():
    policy, seen = loaded(Matrix, model=REMEMBERS, team_reward="own"), np.ones(1, np.float32)
    for _ in range(2):
        policy.reset()
        for agent in ("left", "left", "right"):
            policy.act({agent: seen})
        with pytest.raises(ConfigError, match="all their observations together"):
            policy.act({"left": seen})


def test_a_new_policy_is_scaled_by_its_games_bounds():
    policy = make_policy("ppo", partial(Unlike, dict.fromkeys("ab", (spaces.Box(40, 60, (1,)), LINE))))
    scaled = policy.sides[0].policy.normalizer({"observation.own": torch.tensor([[40.0], [55.0]])})
    assert scaled["observation.own"].ravel().tolist() == pytest.approx([-1, 0.5])


def test_a_rollout_keeps_each_agents_rewards_apart():
    steps = plan("aaba", lambda time, agent: 10.0**time * (1 if agent == "a" else -1))
    played = rollout(PlannedTurns(steps), "random")
    assert (
        [list(each) for each in played.observations] == [list(each) for each in played.actions] == [*map(list, "aaba")]
    )
    assert played.rewards == [{"a": 1, "b": 0}, {"a": 0, "b": -11}, {"a": 110, "b": 0}, {"a": 1000, "b": -1100}]
    assert (played.total, played.terminated) == ({"a": 1111, "b": -1111}, True)
    assert rollout(tug, lambda observation: 1, team_reward="own").total == {0: 8, 1: -8}
    joining = partial(PlannedTogether, plan(["a", "ab", "ab", "ab"], lambda time, agent: 1.0))
    repeated = rollout(joining, loaded(joining, team_reward="own", action_repeat=2))
    assert [each["a"] for each in repeated.rewards] == [1, 2, 1]


def test_rollouts_with_no_seed_differ():
    for env in (Secrets(), Secrets):
        assert len({str([*map(list, rollout(env, "random").actions)]) for _ in range(10)}) > 1


def test_a_rollout_never_sums_rivals_rewards_unasked():
    rivals = partial(PlannedTogether, plan(["ab"] * 3, lambda time, agent: 1.0 if agent == "a" else -1.0))
    for max_steps in (None, 1):
        with pytest.raises(ConfigError, match="Set team_reward to own"):
            rollout(rivals, "random", max_steps)
    assert rollout(rivals, "random", team_reward="sum").rewards == [0, 0, 0]
    assert rollout(rivals, "random", team_reward="own").total == {"a": 3, "b": -3}


def test_a_callable_is_asked_for_one_agent_at_a_time():
    played = rollout(PlannedTurns(plan("aabab")), Alternating)
    assert played.actions == [{"a": 1}, {"a": 0}, {"b": 1}, {"a": 1}, {"b": 0}]
    moves = {"player_1": [0, 1, 2], "player_2": [3, 4]}

    def in_a_row(observation, action_mask, agent):
        return next(move for move in moves[agent] if action_mask[move])

    assert rollout(TICTACTOE, in_a_row).total == {"player_1": 1, "player_2": -1}
    with pytest.raises(ConfigError, match="played 0 as player_2, which is illegal"):
        rollout(TICTACTOE, rock)
