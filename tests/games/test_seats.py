"""Each player's decisions are a trajectory of its own, wherever a rollout is cut."""

from functools import partial

import numpy as np
import pytest
import torch

from rl_lightning import PPO, Game
from rl_lightning.policies.base import Policy
from tests.games.probes import TICTACTOE, PlannedTogether, PlannedTurns, Step, plan, random_steps, tug
from tests.probes import Constant
from tests.support import batches_of, fit

RAW = {"normalize_observations": False, "normalize_rewards": False}


def decisions_of(env, steps, rounds=1, value=None, arguments=None, **data):
    """The valid decisions of each rollout, with their advantages. `value` stands in for the critic."""
    seen = []

    class Watching(PPO):
        def learn(self, round):
            for network in self.networks if value else ():
                network.forward = partial(valued, network)
            for decisions in map(self.with_advantages, round):
                seen.append({name: column[decisions["valid"]] for name, column in decisions.items()})

    def valued(network, batch, state):
        return network.compute_actor_critic(batch, state)._replace(value=value(batch))

    fit(Watching(rollout_steps=steps, gae_lambda=1, **arguments or {}), env, steps * rounds, **RAW | data)
    return seen


def nothing(batch):
    return torch.zeros(batch["valid"].shape)


@pytest.fixture
def winning_moves(monkeypatch):
    """Tic-tac-toe's 0, 3, 1, 4, 2, over and over."""
    forward, moves = Policy.forward, iter([0, 3, 1, 4, 2] * 20)

    def scripted(policy, *arguments):
        action, memory = forward(policy, *arguments)
        return torch.full_like(action, next(moves)) if policy.spaces.sides else action, memory

    monkeypatch.setattr(Policy, "forward", scripted)


@pytest.mark.parametrize(("gamma", "targets"), [(1, [1, 1, 1, -1, -1]), (0.5, [0.25, 0.5, 1, -0.5, -1])])
def test_a_result_is_discounted_once_for_each_of_a_players_own_moves(winning_moves, gamma, targets):
    (rows,) = decisions_of(TICTACTOE, 5, value=nothing, arguments={"gamma": gamma})
    assert rows["side.0"].tolist() == [0, 0, 0, 1, 1]
    assert rows["action"].flatten().tolist() == [0, 1, 2, 3, 4]
    assert rows["reward"].tolist() == [0, 0, 1, 0, -1]
    assert rows["target"].tolist() == targets


@pytest.mark.parametrize("cut", [1, 2, 3, 4])
def test_a_cut_never_gives_one_players_reward_or_value_to_the_other(winning_moves, cut):
    # The first seat's value is 10, and the second's 20.
    rounds = decisions_of(TICTACTOE, cut, 5, lambda batch: 10.0 + 10 * batch["side.0"], {"gamma": 1})
    found = {pair for rows in rounds for pair in zip(rows["side.0"].tolist(), rows["target"].tolist(), strict=True)}
    assert found == {(0, 1), *[(1, -1), (0, 10), (1, 20)] * (cut > 1)}


def test_a_players_transitions_sum_to_its_return_less_what_came_before_its_first_move():
    steps = plan("aaba", lambda time, agent: 10.0**time * (1 if agent == "a" else 2))
    (rows,) = decisions_of(partial(PlannedTurns, steps), 4)
    assert rows["side.0"].tolist() == [0, 0, 0, 1]
    assert rows["reward"].tolist() == [1, 110, 1000, 2222 - 22]


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_with_one_player_it_is_the_usual_estimate(ending):
    def value(batch):
        return 3 + nothing(batch)

    alone = partial(PlannedTurns, plan("aaaaa", lambda time, agent: 1.0, ending), "a")
    game, usual = (decisions_of(env, 7, 3, value, {"gamma": 0.9}) for env in (alone, partial(Constant, 5, ending)))
    for ours, theirs in zip(game, usual, strict=True):
        assert torch.equal(ours["advantage"], theirs["advantage"])
        assert len(ours["advantage"]) == 7


@pytest.mark.parametrize(
    ("env", "steps", "targets"),
    [
        (PlannedTurns, plan("aba", ending="truncated"), [3, 3, 13]),
        (PlannedTurns, [Step("a", {}, {}), Step("b", {}, {"a": "truncated"}), *plan("b")], [2, 0, 0]),
        (PlannedTogether, [Step("ab", {}, {"a": "truncated"}), *plan("bb")], [1, 0, 0, 0]),
        (PlannedTogether, [Step("ab", {}, {"a": "terminated"}), *plan("bb", ending="truncated")], [0, 13, 13, 13]),
    ],
)
def test_a_player_that_runs_out_of_time_bootstraps_from_its_own_last_observation(env, steps, targets):
    def time_and_seat(batch):
        return batch["observation.own"] @ torch.tensor([0.0, 1, 10])

    (rows,) = decisions_of(partial(env, steps), 3, 1, time_and_seat, {"gamma": 1}, team_reward="own")
    assert rows["target"].tolist() == targets


def by_a_plain_loop(steps_of, episode, length, rounds):
    """For each rollout, its transitions, and how many decisions it cut off."""
    rollouts, dropped, clock = [[] for _ in range(rounds)], [0] * rounds, 0
    while clock < length * rounds:
        steps = steps_of(episode)
        for time, step in enumerate(steps[: length * rounds - clock]):
            for agent in step.movers:
                reward, ending, later = 0.0, None, time
                while later == time or (not ending and agent not in steps[later].movers):
                    reward, ending, later = reward + steps[later].pay[agent], steps[later].ends.get(agent), later + 1
                seat, is_first = "abc".index(agent), not any(agent in each.movers for each in steps[:time])
                following = None if ending == "terminated" else [episode, later, seat]
                rollout = (clock + time) // length
                if (clock + later - 1) // length == rollout:
                    rollouts[rollout].append(([episode, time, seat], is_first, reward, ending, following))
                else:
                    dropped[rollout] += 1
        episode, clock = episode + 1, clock + len(steps)
    return rollouts, dropped


def transitions_in(batch, env):
    seen = batch["observation.own"][env].flatten(0, -2)
    rows = {name: batch[name][env].flatten() for name in ("valid", "first", "reward", "terminated", "truncated")}
    for row in rows["valid"].nonzero().flatten().tolist():
        ending = next((name for name in ("terminated", "truncated") if rows[name][row]), None)
        following = None if ending == "terminated" else seen[row + 1].tolist()
        yield seen[row].tolist(), rows["first"][row].item(), rows["reward"][row].item(), ending, following


@pytest.mark.parametrize("kind", [PlannedTurns, PlannedTogether])
@pytest.mark.parametrize(("length", "sides"), [(1, None), (4, ["a", "b", "c"]), (13, None)])
def test_random_games_give_the_transitions_that_a_plain_loop_does(kind, length, sides):
    scripts = [partial(random_steps, 10 * length + env, kind is PlannedTurns) for env in range(3)]
    unused, rounds, count = iter(scripts), 65 // length, len(sides or "1")
    data = RAW | {"num_envs": 3, "team_reward": "own", "game": Game(sides=sides)}
    batches = batches_of(PPO, lambda: kind(next(unused), "abc"), 3 * length * rounds, {"rollout_steps": length}, **data)
    for env, script in enumerate(scripts):
        # Looking for masks took the first episode.
        for round, expected in enumerate(by_a_plain_loop(script, 1, length, rounds)[0]):
            found = []
            for batch in batches[round * count : (round + 1) * count]:
                width = len(batch["valid"]) // 3
                found += transitions_in(batch, slice(env * width, (env + 1) * width))
            assert sorted(found) == sorted(expected)


def test_the_share_of_decisions_that_a_cut_drops_is_logged():
    script = partial(random_steps, 0, True)
    trainer = fit(PPO(rollout_steps=7, epochs=1), partial(PlannedTurns, script, "abc"), 7)
    (dropped,) = by_a_plain_loop(script, 1, 7, 1)[1]
    assert trainer.callback_metrics["train/dropped_share"] == pytest.approx(dropped / 7) != 0


@pytest.mark.parametrize(("mode", "scale"), [("sum", 1), ("mean", 0.5)])
def test_a_shared_reward_reaches_an_agent_that_has_left(mode, scale):
    steps = [Step("ab", {"a": 1.0, "b": 2.0}, {"a": "terminated"}), *plan("b", lambda time, agent: 8.0)]
    first, second = decisions_of(partial(PlannedTogether, steps), 2, team_reward=mode, game=Game(sides=["a", "b"]))
    assert (first["reward"] / scale).tolist() == [11]
    assert (second["reward"] / scale).tolist() == [3, 8]


def test_agents_in_tuple_spaces_earn_their_own_rewards():
    (rows,) = decisions_of(tug, 8, team_reward="own")
    pulls = rows["action"].view(2, 8).sum(0)
    assert torch.equal(rows["reward"].view(2, 8), torch.stack([pulls, -pulls]))
    assert rows["truncated"].tolist() == [False, False, False, True] * 4


def test_shortened_first_episodes_bootstrap_and_count_in_no_curve():
    def always(observation):
        return 1

    class Pulling(PPO):
        def learn(self, round):
            (batch,) = round
            self.lengths = batch["truncated"].int().argmax(1) + 1
            self.whole = [row[start + 1 : start + 11].sum() for row, start in zip(batch["reward"], self.lengths)]  # noqa: B905

    model = Pulling(rollout_steps=20, random_first_lengths=True)
    trainer = fit(model, partial(tug, 10), 160, num_envs=8, game=Game(frozen={"1": always}), **RAW)
    assert len(model.lengths.unique()) > 2
    assert trainer.callback_metrics["train/return/0"] == pytest.approx(np.mean(model.whole))
