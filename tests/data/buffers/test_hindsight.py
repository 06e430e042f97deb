from collections import Counter
from functools import partial

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch

from rl_lightning import (
    DQN,
    SAC,
    ConfigError,
    EnvDataModule,
    HindsightReplayBuffer,
    Window,
    collect,
    make_policy,
    n_step_return,
)
from rl_lightning.envs.goals import GoalJudge
from rl_lightning.envs.making import EnvRecipe
from tests.data.buffers.helpers import columns, episodes, plain, play, saved
from tests.goals import BitFlipping, Costly, Ending, Line, goal_space
from tests.simulators import Reach
from tests.support import batches_of, fit, small

ACHIEVED, DESIRED = "observation.achieved_goal", "observation.desired_goal"
QUICK = {"warmup_steps": 8, "batch_size": 200, "hidden_sizes": [4], "round_steps": 4, "replay_ratio": 0.25}


def goal_rows(events, goal=9999):
    """A row achieves its own number."""
    rows = columns(play(events))
    achieved = np.float32(rows.pop("observation"))[:, None]
    reward = -np.float32(rows["valid"])
    return rows | {ACHIEVED: achieved, DESIRED: np.full_like(achieved, goal), "reward": reward}


def filled(rows, env=None, **arguments):
    buffer = HindsightReplayBuffer(**{"capacity": 100} | arguments)
    buffer.set_env(env or Line())
    buffer.add(rows)
    return buffer


def outcomes(sample, start, count):
    """How often each goal, reward and ending comes, among the first windows that start from a place."""
    goal, place, reward, ended = (np.asarray(sample[n])[:count] for n in (DESIRED, ACHIEVED, "reward", "terminated"))
    assert (goal == goal[:, :1]).all()
    chosen = place[:, 0, 0] == start
    return Counter(zip(*(each[chosen].tolist() for each in (goal[:, 0, 0], reward[:, 0], ended[:, 0])), strict=True))


@pytest.mark.parametrize(("strategy", "goals"), [("future", [2, 3, 4]), ("final", [4]), ("episode", [1, 2, 3, 4])])
def test_a_strategy_draws_its_goals_equally(strategy, goals):
    seen = outcomes(filled(goal_rows(episodes(4)), strategy=strategy).sample(20_000), start=1, count=16_000)
    assert sorted(seen) == [(goal, -float(goal != 2), False) for goal in goals]
    assert list(seen.values()) == pytest.approx([4000 / len(goals)] * len(goals), rel=0.1)


def test_204_of_256_have_new_goals_and_stored_rows_never_change():
    buffer = filled(goal_rows(episodes(4, 3)))
    before = plain(saved(buffer)["columns"])
    assert (buffer.sample(256)[DESIRED][:, 0, 0] != 9999).tolist() == [True] * 204 + [False] * 52
    assert plain(saved(buffer)["columns"]) == before


def test_an_episode_is_sampled_once_it_has_ended():
    rows = goal_rows(episodes(4))
    buffer = filled({name: column[:4] for name, column in rows.items()})
    assert not buffer.can_sample
    buffer.add({name: column[4:] for name, column in rows.items()})
    assert len(buffer) == 4


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
def test_no_goal_comes_from_another_env_or_episode_as_the_ring_wraps(strategy):
    rng = np.random.default_rng(0)
    kinds = rng.choice(["step", "terminated", "truncated", "cut", "abandon"], 600, p=[0.85, 0.05, 0.05, 0.03, 0.02])
    rows = goal_rows(zip(rng.integers(3, size=600).tolist(), kinds, strict=True))
    episode, newest = [], {}
    for row, (env, first) in enumerate(zip(rows["env"], rows["first"], strict=True)):
        episode.append(newest.update({env: row} if first else {}) or newest[env])
    episode, buffer, samples = np.array(episode), filled({}, capacity=37, strategy=strategy), 0
    for end in range(5, len(episode), 5):
        buffer.add({name: column[end - 5 : end] for name, column in rows.items()})
        if buffer.can_sample:
            sample, samples = buffer.sample(50), samples + 1
            start, goal = (sample[name][:40, 0, 0].astype(int) for name in (ACHIEVED, DESIRED))
            assert (episode[start] == episode[goal]).all()
            assert (goal > (episode[start] if strategy == "episode" else start)).all()
    assert samples > 100


def test_a_new_goal_decides_the_ending_unless_something_else_did():
    reached, fell = (filled(goal_rows(episodes(4), goal), Ending(), strategy="episode") for goal in (4, 9))
    assert set(outcomes(reached.sample(500), 1, 400)) == {(goal, -float(goal != 2), goal == 2) for goal in (1, 2, 3, 4)}
    assert {each[::2] for each in outcomes(reached.sample(500), 3, 400)} == {(g, g == 4) for g in (1, 2, 3, 4)}
    assert {each[2] for each in outcomes(fell.sample(500), 3, 400)} == {True}
    # With no compute_terminated, the ending that was collected stays.
    sample = filled(goal_rows(episodes(4), 4), strategy="episode").sample(500)
    assert [{each[2] for each in outcomes(sample, start, 400)} for start in (1, 3)] == [{False}, {True}]


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize(
    ("env", "returns"),
    [(Line, {1: 11.75, 2: 11.25, 3: 11.0, 4: 10.75}), (Ending, {1: 0.0, 2: -1.0, 3: -1.5, 4: 10.75})],
)
def test_every_step_of_a_window_is_relabelled(env, returns, device):
    window = Window(4, frame_stack=2)
    sample = filled(goal_rows(episodes(4)), env(), window=window, device=device).sample(500)
    sample = {name: torch.as_tensor(column[:400]) for name, column in sample.items()}
    starts = sample[ACHIEVED][:, 0, -1, 0] == 0
    targets = n_step_return(sample["reward"], sample["terminated"], sample["valid"], torch.full((400,), 100.0), 0.5)
    goals, last = sample[DESIRED][starts].flatten(1), sample[ACHIEVED][starts, -1, -1, 0]
    assert (goals == goals[:, :1]).all()
    assert set(zip(goals[:, 0].tolist(), targets[starts].tolist(), strict=True)) == set(returns.items())
    assert torch.equal(last, goals[:, 0].clamp(max=3) if env is Ending else torch.full_like(last, 3))


def test_a_saved_buffer_continues_exactly_in_the_middle_of_an_episode():
    rows = goal_rows(episodes(4, 6, 5, 6, 7))
    buffer = filled({name: column[:20] for name, column in rows.items()}, capacity=13)
    twin = filled({}, capacity=13, seed=5)
    twin.load_state_dict(saved(buffer))
    for each in (buffer, twin):
        each.add({name: column[20:28] for name, column in rows.items()})
    assert plain(buffer.sample(64)) == plain(twin.sample(64))


def relabelled(env, model=None, **data):
    data = {"buffer": HindsightReplayBuffer(200), "normalize_rewards": False} | data
    batches = batches_of(DQN, env, 24, QUICK | (model or {}), **data)
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


def vectorised(mode):
    return gym.vector.SyncVectorEnv([Costly] * 2, autoreset_mode=mode)


@pytest.mark.parametrize("env", [Costly, *(partial(vectorised, mode) for mode in ("NextStep", "SameStep"))])
def test_a_reward_may_read_infos(env):
    batch = relabelled(env, num_envs=2)
    place, goal, action = batch[ACHIEVED][:, 1, 0], batch[DESIRED][:, 0, 0], batch["action"][:, 0, 0]
    assert torch.equal(batch["reward"][:, 0], -(place != goal).float() - 2 * action - 10 * (place == 3))
    assert torch.equal(batch["terminated"][:, 0], place == goal)
    assert set(goal.tolist()) == {1, 2, 3, 4, 9}


def test_workers_change_nothing():
    batches = []
    for workers in (0, 2):
        L.seed_everything(0)
        batches.append(plain(relabelled(Costly, num_envs=2, num_env_workers=workers)))
    assert batches[0] == batches[1]


class GoalReach(Reach):
    max_episode_length = 4

    def __init__(self):
        super().__init__(num_envs=3)
        self.single_observation_space = goal_space(self.single_observation_space)

    def reset(self, **arguments):
        return self.observe(super().reset(**arguments)[0]), {}

    def step(self, action):
        offset, *outcome, info = super().step(action)
        return self.observe(offset), *outcome, {"final_obs": self.observe(info["final_obs"])}

    def observe(self, offset):
        return {"observation": offset, "achieved_goal": offset, "desired_goal": torch.zeros_like(offset)}

    def compute_reward(self, achieved, desired, info):
        return -(achieved - desired).abs().mean(-1)


def test_a_tensor_env_is_asked_in_tensors():
    batch = batches_of(SAC, GoalReach, 24, QUICK, buffer=HindsightReplayBuffer(100), normalize_rewards=False)[-1]
    torch.testing.assert_close(batch["reward"][:, 0], -(batch[ACHIEVED][:, 1] - batch[DESIRED][:, 0]).abs().mean(-1))
    assert batch[DESIRED][:, 0].any(-1).sum() == 160


def test_clipping_covers_new_rewards():
    assert set(relabelled(Costly, clip_rewards=True)["reward"][:, 0].tolist()) == {-1, 0}


def test_new_goals_stay_apart_when_normalised_though_the_real_one_never_moves():
    goals = relabelled(Line, normalize_observations=True)[DESIRED][-200:, 0, 0].unique()
    assert len(goals) == 5
    assert goals.abs().max() < 5


def test_prefilled_demonstrations_get_new_goals_and_mixed_ones_keep_theirs():
    collect(EnvDataModule(partial(Line, goal=7.0)), make_policy("dqn", Line), "shown", episodes=2)
    goals = relabelled(Line, demonstrations="shown")[DESIRED][:200, 0, 0]
    assert (goals[:80] <= 4).all()
    assert goals[80:].tolist() == [9] * 20 + [7] * 100
    assert set(relabelled(Line, demonstrations="shown", demo_prefill=True)[DESIRED][:, 0, 0].tolist()) >= {1, 7, 9}
    with pytest.raises(ConfigError, match=r"reads info\.effort, info\.toll, which the rows in the buffer lack"):
        relabelled(Costly, demonstrations="shown", demo_prefill=True)


class Blind(Line):
    compute_reward = None

    def step(self, action):
        raise AssertionError


class Stale(Line):
    def compute_reward(self, achieved, desired, info):
        return float(info["is_success"])


class Stateful(Line):
    def compute_reward(self, achieved, desired, info):
        return super().compute_reward(achieved, desired, info) - self.place[0]


class Late(Line):
    def info(self, action):
        return {"bonus": 5.0}

    def compute_reward(self, achieved, desired, info):
        return info.get("bonus", 0) if achieved[0] == 3 else 0.0


class Doubled(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


class Endless(gym.Wrapper):
    def step(self, action):
        observation, reward, _, truncated, info = self.env.step(action)
        return observation, reward, False, truncated, info


@pytest.mark.parametrize(
    ("env", "data", "message"),
    [
        ("CartPole-v1", {}, "needs a goal env, but the observation has no achieved_goal or desired_goal"),
        (Line, {"drop_observations": ["achieved_goal"]}, "has no achieved_goal. "),
        (Blind, {}, "the env has no compute_reward"),
        (Line, {"wrappers": [Doubled]}, "paid -2 for a step where its compute_reward gives -1"),
        (Line, {"action_repeat": 2}, "paid -2 .* Leave out action_repeat"),
        (Stale, {}, r"reads info\['is_success'\], which holds only for the goal that the episode really had"),
        (Stateful, {}, "another reward for the same arguments one step later"),
        (Late, {}, "paid 5 .* info_keys"),
        (partial(Ending, goal=2.0), {"wrappers": [Endless]}, "went on from a step that its compute_terminated"),
    ],
)
def test_an_env_that_cannot_be_relabelled_is_refused_before_any_update(env, data, message):
    model = DQN(**QUICK)
    model.learn = lambda round: [pytest.fail("an update") for _ in round]
    with pytest.raises(ConfigError, match=message):
        fit(model, env, 24, buffer=HindsightReplayBuffer(100), **data)


def test_the_mends_that_refusals_name_work():
    class Explained(Doubled):
        def compute_reward(self, *arguments):
            return 2 * self.env.compute_reward(*arguments)

    assert set(relabelled(Line, wrappers=[Explained])["reward"][:, 0].tolist()) == {-2, 0}
    assert set(relabelled(Late, buffer=HindsightReplayBuffer(100, info_keys=["bonus"]))["reward"][:, 0].tolist()) == {
        0,
        5,
    }


def test_rounding_across_a_threshold_and_a_goal_that_moves_on_are_no_mismatch():
    class Moving(Line):
        def step(self, action):
            _, *rest = super().step(action)
            self.goal = self.place + 1
            return self.observe(), *rest

    class Far(Line):
        def reset(self, **arguments):
            super().reset(**arguments)
            self.place = self.place + 123_456.789
            return self.observe(), {}

        def compute_reward(self, achieved, desired, info):
            return -np.abs(achieved - desired).sum(-1)

    for env in (partial(Line, goal=2.5 + 1e-9), Moving, partial(Far, goal=123_458.8)):
        assert relabelled(env, wrappers=[partial(gym.wrappers.TimeLimit, max_episode_steps=4)])["reward"].min() <= -1


def test_other_kinds_of_sample_and_priorities_are_refused():
    with pytest.raises(ConfigError, match="Use it with an algorithm such as DQN"):
        fit(small("dreamerv3"), Line, 24, buffer=HindsightReplayBuffer(100))
    with pytest.raises(ConfigError, match="takes no argument 'alpha'"):
        HindsightReplayBuffer(alpha=0.6)
    with pytest.raises(ConfigError, match=r"n_sampled_goal, use data\.buffer\.num_goals"):
        HindsightReplayBuffer(n_sampled_goal=4)


def test_nested_and_discrete_goals_reach_the_env_as_it_gave_them():
    class Rooms(gym.Env):
        observation_space = goal_space(gym.spaces.Dict(room=gym.spaces.Discrete(3, start=5)))

        def compute_reward(self, achieved, desired, info):
            self.asked = True
            return 10 * achieved["room"] + desired["room"]

    env = Rooms()
    env.asked = False
    judge = GoalJudge(env.observation_space, lambda function, *arguments: function(env, *arguments))
    assert judge([np.array([0, 2])], [np.array([1, 1])], {})[0].tolist() == [56, 76]
    assert not env.asked


@pytest.mark.parametrize("name", ["FetchReach-v4", "PointMaze_UMaze-v3"])
def test_gymnasium_robotics_envs_need_only_their_id(name):
    kwargs = {"max_episode_steps": 6} | ({"continuing_task": False} if "Maze" in name else {})
    batch = batches_of(SAC, name, 12, QUICK, buffer=HindsightReplayBuffer(100), env_kwargs=kwargs)[-1]
    env, goals = EnvRecipe(name).make().unwrapped, (batch[ACHIEVED][:, 1].numpy(), batch[DESIRED][:, 0].numpy())
    assert batch["reward"][:, 0].tolist() == env.compute_reward(*goals, {}).tolist()
    assert len(batch["reward"][:, 0].unique()) == 2
    assert torch.equal(batch["terminated"][:, 0], batch["reward"][:, 0] == 1)


@pytest.mark.parametrize("relabels", [True, False])
def test_bit_flipping_is_learned_only_in_hindsight(relabels):
    class Successes(L.Callback):
        def __init__(self):
            self.seen = []

        def on_episode_end(self, trainer, model, episode):
            self.seen.append(episode.terminated)

    settings = {"lr": 2e-3, "replay_ratio": 1.0, "round_steps": 2, "warmup_steps": 20, "target_update_every": 100}
    buffer, successes = HindsightReplayBuffer(num_goals=5) if relabels else None, Successes()
    fit(DQN(**settings, epsilon_end=0.02), BitFlipping, 4000, [successes], num_envs=2, buffer=buffer)
    share = np.mean(successes.seen[-50:])
    assert share > 0.9 if relabels else share < 0.2
