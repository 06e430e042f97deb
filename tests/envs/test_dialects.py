"""Masks, flags, states, names and infos as people write them: each is read rightly, or refused with the cause."""

import enum
import io
from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import FlattenObservation, TimeLimit
from gymnasium.wrappers.vector import DictInfoToList, TransformReward
from pettingzoo import ParallelEnv
from pettingzoo.utils import BaseParallelWrapper

from rl_lightning import A2C, ConfigError, EnvError, load_policy, make_policy, rollout
from rl_lightning.data.episodes import InfoFigures, figures_of
from rl_lightning.data.training_collector import TrainingCollector
from rl_lightning.envs.actions import ActionCodec
from rl_lightning.envs.making import EnvRecipe, start_envs
from rl_lightning.envs.rendering import Camera
from rl_lightning.envs.spaces import Spaces
from tests.probes import UNIT, Constant, Counter, Masked
from tests.support import fit, score, small

INF = np.inf


def collector_for(env, info_metrics=None, **recipe):
    envs = start_envs(EnvRecipe(env, **recipe), 1)
    collector = TrainingCollector(envs, lambda env, episode: episode, True, info_metrics)
    collector.reset()
    (model := A2C(hidden_sizes=[4])).build_for(replace(envs.spaces, masked="action_mask" in collector.observation))
    collector.attach(model.policy)
    return collector


def rows_of(env, steps=8, **recipe):
    return collector_for(env, **recipe).collect(steps, random=True)


@pytest.mark.parametrize(
    "mask",
    [
        np.float32([0, -INF, 0]),
        [0, -(10**9), 0],
        np.float32([1, -INF, 1]),
        [1, -1, 1],
        [0.2, 0, 0.8],
        torch.tensor([0, -1e8, 0], dtype=torch.bfloat16, requires_grad=True),
        np.array([True, False, True], object),
    ],
    ids=str,
)
def test_a_mask_may_be_flags_weights_or_for_adding_to_logits(mask):
    assert ActionCodec(spaces.Discrete(3)).flatten_mask(mask).tolist() == [True, False, True]


def test_a_mask_of_zeros_means_what_the_envs_other_masks_do():
    codec = ActionCodec(spaces.Discrete(3))
    assert codec.flatten_mask(np.zeros(3)).all()
    for other, is_legal in [([0, -9, 0], True), ([0, 1, 0], False)]:
        codec.flatten_mask(other)
        assert codec.flatten_mask([0, 0, 0]).tolist() == codec.flatten_mask(np.zeros(3)).tolist() == [is_legal] * 3


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([1, 0, -1], "ambiguous"),
        ([0, 1, 2], "ambiguous"),
        ([0, np.nan, 0], "ambiguous"),
        ([0, 2], "not a list of the legal"),
    ],
)
def test_a_mask_that_could_mean_two_things_is_refused(mask, message):
    with pytest.raises(EnvError, match=message):
        ActionCodec(spaces.Discrete(3)).flatten_mask(mask)


class MaskAsProperty(Masked):
    action_masks = property(lambda self: self.mask)


class MaskAsInSmac(Masked):
    def get_avail_actions(self):
        return self.mask


@pytest.mark.parametrize(
    "env",
    [
        lambda: TimeLimit(MaskAsProperty("elsewhere"), 9),
        lambda: TimeLimit(MaskAsInSmac("elsewhere"), 9),
        lambda: FlattenObservation(Masked()),
    ],
)
def test_a_mask_is_found_through_wrappers(env):
    rows = rows_of(env)
    assert rows["action_mask"][rows["valid"]].sum(1).tolist() == [2] * 8
    assert len(rollout(env(), make_policy("ppo", env), deterministic=False)) == 4


class Answering(Constant):
    """`change` rewrites what its step returns."""

    def __init__(self, change):
        super().__init__()
        self.change = change

    def step(self, action):
        return self.change(*super().step(action))


@pytest.mark.parametrize("wrappers", [[], [partial(TimeLimit, max_episode_steps=9)]], ids=["bare", "wrapped"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda o, r, t, c, i: (o, r, c, i), r"step\(\) must return \(observation, reward, terminated, truncated"),
        (lambda *_: None, r"step\(\) must return"),
        (lambda o, r, t, c, i: (o, None, t, c, i), "reward must hold numbers, but is None"),
        (lambda o, r, t, c, i: (o, [1, 2], t, c, i), "as reward, where one value belongs. Weight and sum"),
        (lambda o, r, t, c, i: (o, r, {"__all__": False}, c, i), "terminated must hold numbers"),
        (lambda o, r, t, c, i: (o, r, t, c, "fine"), "info must be a dict"),
        (lambda o, r, t, c, i: ((o, i), r, t, c, i), "observation must hold numbers"),
        (lambda o, r, t, c, i: (torch.ones(1, device="meta"), r, t, c, i), "Reading it failed"),
    ],
)
def test_what_cannot_be_read_is_not_said_to_be_raised(change, message, wrappers):
    with pytest.raises(EnvError, match=message) as caught:
        rows_of(partial(Answering, change), wrappers=wrappers)
    assert "raised" not in str(caught.value)


def test_an_envs_own_failure_to_unpack_is_its_own_and_an_old_reset_is_named():
    with pytest.raises(EnvError, match="Env 0 raised ValueError: need at least one array"):
        rows_of(partial(Answering, lambda *_: np.stack([])))
    with pytest.raises(EnvError, match=r"Env 0: reset\(seed=\.\.\., options=\.\.\.\) must return"):
        rows_of(type("Old", (Constant,), {"reset": lambda self: [0]}))


@pytest.mark.parametrize("repeat", [1, 2])
def test_tensors_lists_and_a_missing_info_are_read(repeat):
    def change(observation, reward, terminated, truncated, info):
        weight = torch.ones(1, requires_grad=True)
        return [weight * 0.5, weight * 2, torch.tensor(terminated), [truncated], None]

    rows = rows_of(partial(Answering, change), 2, action_repeat=repeat)
    assert (rows["observation"][1], rows["reward"][1], rows["truncated"].any()) == (0.5, 2 * repeat, False)


def test_act_names_the_pair_that_reset_returns():
    with pytest.raises(ConfigError, match=r"all that reset\(\) or step\(\) returned"):
        make_policy("ppo", Constant).act(Constant().reset())


@pytest.mark.parametrize(
    ("info", "success"),
    [
        ({"is_success": {"grasp": True, "task": False}}, 0),
        ({"success": torch.ones(1)}, 1),
        ({"battle_won": True}, 1),
        ({"is_success": {"grasp": True}}, None),
        ({"is_success": "yes"}, None),
        ({"success": [True, False]}, None),
    ],
)
def test_a_success_flag_never_stops_a_run(info, success):
    (figures := InfoFigures(1, {})).add([info], np.ones(1, bool))
    assert figures_of(figures.pop(np.arange(1)), 0).get("success") == success


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_training_episodes_have_the_figures_of_evaluation_across_a_resume(mode):
    single = type("Repeatable", (Counter,), {"_observe": lambda self: np.float32([self.time])})
    env = partial(SyncVectorEnv, [single] * 2, autoreset_mode=mode) if mode else single
    before, after = (collector_for(env, {"cost": "sum", "nested.depth": "mean", "never": "sum"}) for _ in range(2))
    before.collect(2)
    torch.save(before.state_dict(), file := io.BytesIO())
    assert after.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True)) is None
    after.collect(6)
    assert after.episodes.pop_means() == {"return": 6, "length": 3, "success": 1, "cost": 3, "nested.depth": 2}


def test_a_training_episode_that_reports_no_success_has_failed():
    def change(observation, reward, terminated, truncated, info):
        steps.append(0)
        return observation, reward, terminated, truncated, {"success": True} if len(steps) == 7 else {}

    steps, collector = [], collector_for(partial(Answering, change))
    collector.collect(20)
    assert collector.episodes.pop_means()["success"] == 0.25


def test_a_run_logs_its_info_metrics():
    assert fit(A2C(), Counter, 10, info_metrics={"cost": "max"}).callback_metrics["train/cost"] == 1.5


class Batched(VectorEnv):
    """Observes 10 × the episode's number plus the time. It starts anew within every second step."""

    num_envs, single_observation_space, single_action_space = 2, spaces.Box(0, 99, (1,)), UNIT

    def __init__(self, key=None, mode=None, pay=1.0):
        self.key, self.pay, self.metadata = key, pay, {"autoreset_mode": mode} if mode else {}

    def reset(self, *, seed=None, options=None):
        self.clock = torch.zeros(2, 1)
        return self.clock, {}

    def step(self, actions):
        final = self.clock + 1
        cut = final[:, 0] % 10 == 2
        self.clock = final + 8 * cut[:, None]
        info = {"log": np.zeros(5)} | ({self.key: final} if self.key else {})
        return self.clock, torch.full((2, 1), self.pay, requires_grad=True), [False] * 2, cut, info


@pytest.mark.parametrize(
    ("key", "mode"),
    [("final_observation", None), ("terminal_observation", "same_step"), ("final_obs", AutoresetMode.NEXT_STEP)],
)
def test_final_observations_show_that_a_vector_env_resets_within_the_step(key, mode):
    rows = rows_of(partial(Batched, key, mode), 4)
    assert rows["observation"][rows["env"] == 0, 0].tolist() == [0, 1, 2, 10, 11, 12]


def test_a_vector_env_that_hides_how_it_resets_is_refused_or_named():
    with pytest.raises(EnvError, match=r"no final observation.*final_obs"):
        rows_of(partial(Batched, mode=AutoresetMode.SAME_STEP))
    with pytest.warns(UserWarning, match="no autoreset mode"), pytest.raises(EnvError, match="no mere reset"):
        rows_of(Batched)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_envs_infos_may_be_a_list_and_a_restart_earns_nothing(mode):
    def make():
        return DictInfoToList(SyncVectorEnv([partial(Masked, "info")] * 2, autoreset_mode=mode))

    collector = collector_for(make, wrappers=[partial(TransformReward, func=np.ones_like)])
    rows = collector.collect(15, random=True)
    assert set(rows["action_mask"][rows["valid"]].sum(1)) == {2}
    assert collector.episodes.pop_means() == {"return": 4, "length": 4}


def test_a_vector_env_that_ignores_its_seed_is_named():
    envs = start_envs(EnvRecipe(partial(SyncVectorEnv, [Counter])), 1)
    envs.reset([5])
    with pytest.warns(UserWarning, match="ignores reset's seed"):
        envs.reset([5])


def test_a_vector_env_is_not_filmed_through_a_single_env_of_other_spaces():
    recipe = EnvRecipe("CartPole-v1", native_vector=True)
    with pytest.raises(ConfigError, match=r"differ in their observations.*native_vector or video"):
        Camera(recipe, Spaces.of(UNIT, spaces.Discrete(2)))


@pytest.mark.parametrize(("low", "high", "action"), [(-1e10, 1e10, 0.5), (-1e20, 1e20, 0.5), (0, 4e10, 3e10)])
def test_a_huge_range_about_zero_is_no_bound(low, high, action):
    assert ActionCodec(spaces.Box(low, high, (1,), np.float64)).decode(np.float32([[0.5]]))[0] == action


class Duo(ParallelEnv):
    """Runs out of time after three steps. Each agent has one legal action, which it is told nowhere."""

    def __init__(self, names=("left", "right")):
        self.possible_agents = list(names)

    def observation_space(self, agent):
        return UNIT

    def action_space(self, agent):
        return spaces.Discrete(3)

    def each(self, value):
        return dict.fromkeys(self.possible_agents, value)

    def legal(self, agent):
        return np.arange(3) == (self.time + self.possible_agents.index(agent)) % 3

    def reset(self, seed=None):
        self.time, self.agents = 0, list(self.possible_agents)
        return self.each([0]), self.each({})

    def step(self, actions):
        self.time += 1
        self.agents = self.agents * (self.time < 3)
        return self.each([0]), self.each(1.0), self.each(False), self.each(self.time == 3), self.each({})


@pytest.mark.parametrize(
    "methods",
    [
        {"action_masks": lambda self: {agent: self.legal(agent) for agent in self.agents}},
        {"action_masks": Duo.legal},
        {"get_avail_actions": lambda self: [self.legal(agent).tolist() for agent in self.agents]},
        {"action_masks": lambda self: np.concatenate([self.legal(agent) for agent in self.agents])},
    ],
    ids=["by agent", "for one agent", "in order", "flat"],
)
def test_a_teams_masks_may_come_from_a_method(methods):
    def make():
        return BaseParallelWrapper(type("Masking", (Duo,), methods | {"reset": lambda *a, **_: Duo.reset(a[0])})())

    rows = rows_of(make, 3)
    assert rows["action"][:3].tolist() == [[0, 1], [1, 2], [2, 0]]
    played = rollout(make(), make_policy("ppo", make))
    assert [list(actions.values()) for actions in played.actions] == [[0, 1], [1, 2], [2, 0]]


@pytest.mark.parametrize("keeps_agents", [False, True])
def test_the_key_for_all_agents_is_no_agent(keeps_agents):
    class FromRLlib(Duo):
        def step(self, actions):
            observations, rewards, ended, cut, infos = super().step(actions)
            self.agents, cut = (list(self.possible_agents), {}) if keeps_agents else (self.agents, cut)
            return observations, rewards | {"__all__": 2}, ended, cut | {"__all__": self.time == 3}, infos

    rows = rows_of(FromRLlib, 3)
    assert (rows["reward"].tolist(), rows["truncated"].tolist()) == ([2, 2, 2, 0], [0, 0, 1, 0])
    assert rollout(FromRLlib(), make_policy("ppo", FromRLlib)).rewards == [2, 2, 2]


def test_a_truncated_agent_needs_its_final_observation():
    class Hasty(Duo):
        def step(self, actions):
            observations, *rest = super().step(actions)
            return {agent: observations[agent] for agent in self.agents}, *rest

    with pytest.raises(EnvError, match="Env 0: the agent 'left' was truncated, and needs a final observation"):
        rows_of(Hasty)


def test_agents_of_any_name_are_saved_and_answered_under_it():
    side = enum.Enum("Side", "LEFT RIGHT")
    names = [("red", np.int64(0)), side.LEFT, np.str_("blue"), 7]
    fit(small("a2c"), partial(Duo, names), 0).save_checkpoint("team.ckpt")
    assert list(load_policy("team.ckpt").act(Duo(names).reset()[0])) == names


@pytest.mark.parametrize(
    ("methods", "state"),
    [
        ({"state": lambda self: {"time": self.time, "map": [np.ones((1, 2)), torch.zeros(1)]}}, [1, 1, 1, 0]),
        ({"get_state": lambda self: [self.time, 5]}, [1, 5]),
        ({"get_state": lambda self: {"simulator": self}}, None),
        ({"state": lambda self: None}, None),
    ],
)
def test_a_global_state_is_found_wherever_it_is(methods, state):
    rows = rows_of(type("Stateful", (Duo,), methods), 2)
    assert (rows["observation.global_state"][1].tolist() if "observation.global_state" in rows else None) == state


class Battle:
    """SMAC's own interface. It is won if the time runs out."""

    def get_env_info(self):
        return {"n_agents": 2, "n_actions": 3, "obs_shape": 1, "state_shape": 2, "episode_limit": 3}

    def get_obs(self):
        return [np.float32([self.time])] * 2

    def get_state(self):
        return np.float32([self.time, 7])

    def get_avail_actions(self):
        return [[int(action == (self.time + agent) % 3) for action in range(3)] for agent in range(2)]

    def reset(self):
        self.time = 0
        return self.get_obs(), self.get_state()

    def step(self, actions):
        assert [type(action) for action in actions] == [int, int]
        assert all(legal[action] for legal, action in zip(self.get_avail_actions(), actions, strict=True))
        self.time += 1
        return 1, self.time == 3, {"battle_won": self.time == 3, "episode_limit": self.time == 3}


class LiteBattle(gym.Env, Battle):
    """As SMAClite has it."""

    observation_space, action_space = spaces.Tuple([UNIT] * 2), spaces.Tuple([spaces.Discrete(3)] * 2)

    def reset(self, *, seed=None, options=None):
        return Battle.reset(self)[0], {}

    def step(self, actions):
        reward, is_over, info = Battle.step(self, actions)
        return self.get_obs(), reward, False, is_over, info


@pytest.mark.parametrize("env", [Battle, lambda: TimeLimit(LiteBattle(), 9)], ids=["SMAC", "SMAClite"])
def test_smacs_dialect_from_training_to_deployment(env):
    rows = rows_of(env, 3)
    assert rows["observation.global_state"][2].tolist() == [2, 7]
    assert (rows["truncated"][2], rows["action_mask"][3].sum()) == (True, 2)
    trainer = fit(small("qmix"), env, 24, test_episodes=1)
    assert (trainer.callback_metrics["train/success"], score(trainer)) == (1, 3)
    trainer.save_checkpoint("team.ckpt")
    assert rollout(env(), load_policy("team.ckpt")).rewards == [1, 1, 1]


class MissionSpace(gym.Space):
    ordered_placeholders = None


class MiniGridEnv(Constant):
    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Dict(image=spaces.Box(0, 255, (7, 7, 3), np.uint8), mission=MissionSpace())


def test_minigrids_codes_are_no_pixels_and_its_one_mission_says_nothing():
    found = start_envs(EnvRecipe(MiniGridEnv), 1).spaces
    assert list(map(str, found.observation.entries)) == ["observation.image: grid [7, 7, 3]"]
    assert not Spaces.of(MiniGridEnv().observation_space, spaces.Discrete(2)).difference(found)
