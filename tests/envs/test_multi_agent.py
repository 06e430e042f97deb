from functools import partial

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
from gymnasium import spaces
from mpe2 import simple_speaker_listener_v4, simple_spread_v4
from pettingzoo import ParallelEnv

from rl_lightning import A2C, DQN, PPO, QMIX, ConfigError, EnvError, ReplayBuffer, ReservoirReplayBuffer, load_policy
from rl_lightning.envs.making import EnvRecipe
from tests.probes import UNIT, check_action, small_hunt
from tests.support import batches_of, fit, rollout_return, same_weights, score, small

COIN = spaces.Discrete(2)
SPREAD = "mpe2.simple_spread_v4:parallel_env"


class Shifts(ParallelEnv):
    """`b` leaves at step 2 and `c` joins at step 3. Each sees the time, earns 1 a step, and checks its action."""

    possible_agents = ("a", "b", "c")

    def __init__(self, observations=(UNIT,) * 3, actions=(COIN,) * 3, ending="terminated", masks=None):
        self.observations, self.actions = (dict(zip("abc", each, strict=True)) for each in (observations, actions))
        self.ending, self.masks = ending, masks or {}

    def observation_space(self, agent):
        return self.observations[agent]

    def action_space(self, agent):
        return self.actions[agent]

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["a", "b"]
        return self._observe(self.agents)

    def _observe(self, agents):
        seen = {agent: self.observations[agent] for agent in agents}
        observations = {
            agent: np.float32([self.time]) if space is UNIT else space.sample() for agent, space in seen.items()
        }
        masks = {agent: mask if agent in self.agents else [0] * len(mask) for agent, mask in self.masks.items()}
        return observations, {
            agent: {"action_mask": masks[agent]} if agent in masks else {"cost": 2} for agent in agents
        }

    def step(self, actions):
        assert list(actions) == self.agents
        for agent, action in actions.items():
            check_action(self.actions[agent], action)
            assert agent not in self.masks or self.masks[agent][action]
        self.time += 1
        self.agents = {1: ["a", "b"], 2: ["a"], 3: ["a", "c"], 4: []}[self.time]
        everyone = list(dict.fromkeys([*actions, *self.agents]))
        gone = {agent: agent not in self.agents for agent in everyone}
        cut = dict.fromkeys(everyone, self.time == 4 and self.ending == "truncated")
        observations, infos = self._observe(everyone)
        return (
            observations,
            dict.fromkeys(actions, 1.0),
            {agent: gone[agent] and not cut[agent] for agent in everyone},
            cut,
            infos,
        )


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_agents_keep_their_slots_and_one_leaving_does_not_end_the_episode(ending):
    (rollout,) = batches_of(A2C, partial(Shifts, ending=ending), 4, {"rollout_steps": 4})
    rows = {name: column[0, :5].squeeze(-1).int().tolist() for name, column in rollout.items()}
    last = [1, 0, 1] if ending == "truncated" else [0, 0, 0]
    assert rows["alive"] == [[1, 1, 0], [1, 1, 0], [1, 0, 0], [1, 0, 1], last]
    assert rows["observation.own"][:4] == rows["global_state"][:4] == [[0, 0, 0], [1, 1, 0], [2, 0, 0], [3, 0, 3]]
    assert (rows["reward"], rows["valid"], rows[ending]) == ([2, 2, 1, 2, 0], [1, 1, 1, 1, 0], [0, 0, 0, 1, 0])
    assert rows["truncated" if ending == "terminated" else "terminated"] == [0] * 5


def test_the_envs_own_state_is_used_where_it_has_one():
    (rollout,) = batches_of(A2C, small_hunt, 1, {"rollout_steps": 1})
    assert rollout["global_state"][0, 0].reshape(9, 3).sum(0).tolist() == [3, 2, 0]


def test_the_team_reward_may_be_the_mean_and_figures_come_from_any_agent():
    trainer = fit(
        small("a2c"), Shifts, 0, team_reward="mean", info_metrics={"cost": "sum", "c.cost": "sum"}, test_episodes=1
    )
    results = trainer.test(trainer.lightning_module, trainer.datamodule, verbose=False)[0]
    assert (results["test/return"], results["test/cost"], results["test/c.cost"]) == (4, 8, 4)


IMAGE = spaces.Box(0, 255, (5, 5, 3), np.uint8)
UNLIKE = {
    "observations": (UNIT, spaces.Discrete(4, start=2), spaces.Dict(x=spaces.Box(0, 1, (2, 3)))),
    "actions": (spaces.Discrete(2, start=-5), spaces.Discrete(5), spaces.Discrete(3)),
}
HYBRID = (spaces.Box(3, 4, (2,)), spaces.MultiDiscrete([2, 4]), spaces.Tuple([spaces.Discrete(3), UNIT]))
TEAMS = {
    "unlike": ("qmix", UNLIKE),
    "masked": ("wqmix", {"actions": UNLIKE["actions"][::-1], "masks": {"a": [1, 0, 1], "b": [0, 1, 0, 0, 1]}}),
    "nested": ("qmix", {"observations": (spaces.Dict(eye=IMAGE, ear=spaces.Discrete(3, start=1)),) * 3}),
    "hybrid": ("ppo", {"actions": HYBRID}),
    "continuous": ("a2c", {"actions": (spaces.Box(3, 4, (2,)),) * 3, "observations": (IMAGE,) * 3}),
}


@pytest.mark.parametrize("frame_stack", [1, 2])
@pytest.mark.parametrize("team", TEAMS)
def test_any_team_from_training_to_deployment(team, frame_stack):
    name, arguments = TEAMS[team]
    own = {"max_episode_steps": None} if "qmix" in name else {"central_critic": name == "ppo", "recurrent": True}
    model = small(name, **own)
    data = {"frame_stack": frame_stack, "normalize_observations": True, "test_episodes": 2}
    trainer = fit(model, partial(Shifts, **arguments), 48, num_envs=2, **data)
    assert score(trainer) == 7
    trainer.save_checkpoint("team.ckpt")
    policy, env = load_policy("team.ckpt"), Shifts(**arguments)
    observations, infos = env.reset()
    while env.agents:
        masks = {agent: infos[agent].get("action_mask") for agent in env.agents}
        actions = policy.act({agent: observations[agent] for agent in env.agents}, masks, deterministic=False)
        observations, *_, infos = env.step(actions)


@pytest.mark.parametrize(("name", "own"), [("qmix", {}), ("ppo", {"central_critic": True, "recurrent": True})])
def test_an_agent_acts_on_its_own_observation_alone(name, own):
    model = small(name, **own)
    fit(model, SPREAD, 0)
    for parameter in model.parameters():
        parameter.data.normal_()
    rng, chosen = np.random.default_rng(0), []
    for _ in range(20):
        model.policy.reset()
        others = {f"agent_{index}": rng.normal(size=18) * 5 for index in (1, 2)}
        chosen.append(model.policy.act({"agent_0": np.ones(18), **others}))
    assert len({each["agent_0"] for each in chosen}) == 1 < len({each["agent_1"] for each in chosen})


@pytest.mark.parametrize(
    "env", [SPREAD, "Foraging-5x5-2p-1f-v3", "rware-tiny-2ag-v2", simple_speaker_listener_v4.parallel_env]
)
@pytest.mark.parametrize("name", ["qmix", "ppo"])
def test_other_peoples_envs_score_the_same_in_test_and_deployed(env, name):
    model = small(name, **{"max_episode_steps": None} if name == "qmix" else {})
    short = {"max_steps": 50} if str(env).startswith("rware") else None
    trainer = fit(model, env, 112, test_episodes=1, env_kwargs=short)
    tested = score(trainer)
    assert rollout_return(model.policy, trainer.datamodule, model.episodes[0]["seed"]) == pytest.approx(tested)


def test_a_foraging_episode_depends_on_its_seed_alone():
    env = EnvRecipe("Foraging-5x5-3p-1f-v3").make()
    assert np.array_equal(env.reset(seed=1)[0]["own"], env.reset(seed=1)[0]["own"])


def test_workers_change_nothing_and_a_callback_reaches_through_pettingzoo_wrappers():
    class Shorten(L.Callback):
        def on_train_start(self, trainer, model):
            trainer.datamodule.set_attr("max_cycles", 4)

    models = []
    for workers in (0, 2):
        L.seed_everything(0)
        models.append(small("qmix", max_episode_steps=4))
        trainer = fit(models[-1], SPREAD, 64, [Shorten()], num_envs=2, num_env_workers=workers)
        assert trainer.callback_metrics["train/length"] == 4
    assert same_weights(*models)


class Pair(gym.Env):
    """Tuple spaces, and no word of how many agents there are."""

    observation_space = spaces.Tuple([UNIT] * 2)
    action_space = spaces.Tuple([spaces.Discrete(2)] * 2)

    def reset(self, *, seed=None, options=None):
        return ([0], [0]), {}

    def step(self, action):
        return ([0], [0]), [1, 2], [True, False], [False, True], {}


def test_tuple_spaces_are_agents_only_if_the_env_or_the_user_says_so():
    with pytest.raises(EnvError, match="set multi_agent to true"):
        fit(A2C(), Pair, 5)
    assert score(fit(A2C(), Pair, 5, multi_agent=True, test_episodes=1)) == 3


@pytest.mark.parametrize(
    ("model", "data", "error", "message"),
    [
        (QMIX, {"env": simple_spread_v4.env}, ConfigError, "cannot learn a game"),
        (QMIX, {"env": "CartPole-v1"}, ConfigError, "needs several agents"),
        (QMIX, {"env": partial(Shifts, actions=HYBRID)}, ConfigError, "one Discrete action per agent"),
        (DQN, {"env": Shifts}, ConfigError, "Use QMIX or PPO"),
        (partial(PPO, central_critic=True), {"env": "CartPole-v1"}, ConfigError, "central_critic needs several"),
        (PPO, {"env": "CartPole-v1", "multi_agent": True}, ConfigError, "an entry per agent"),
        (QMIX, {"env": Shifts, "buffer": ReplayBuffer(storage_unit="timesteps")}, ConfigError, "storage_unit episodes"),
        (
            QMIX,
            {"env": Shifts, "buffer": ReservoirReplayBuffer(99, "episodes", max_item_length=9)},
            ConfigError,
            "max_episode_steps",
        ),
        (partial(QMIX, compile=True), {"env": Shifts}, ConfigError, "Set max_episode_steps"),
        (QMIX, {"env": partial(Shifts, masks={"a": [0, 0]})}, EnvError, "allows no action"),
        (PPO, {"env": type("Few", (Shifts,), {"possible_agents": ("a", "b")})}, EnvError, "'c' is none of"),
        (QMIX, {"env": "predator-pray"}, ConfigError, "Did you mean 'predator-prey'"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(model, data, error, message):
    with pytest.raises(error, match=message):
        fit(model(), total_steps=10, **data)


def test_statistics_come_from_playing_agents_only():
    model = small("a2c", rollout_steps=4)
    fit(model, Shifts, 4, normalize_observations=True)
    (standardizer,) = model.policy.normalizer.standardizers
    assert standardizer.moments.mean == pytest.approx(np.mean([0, 0, 1, 1, 2, 3, 3]))


def test_the_only_agent_with_a_mask_may_leave():
    assert score(fit(small("a2c"), partial(Shifts, masks={"b": [0, 1]}), 8, test_episodes=1)) == 7


class Careless(Shifts):
    """Truncates everyone at once but keeps its `agents`, frees only one mask, and has a nested state."""

    state_space = spaces.Dict(side=spaces.Discrete(3), time=UNIT)

    def state(self):
        return {"side": 2, "time": [self.time]}

    def step(self, actions):
        observations, rewards, terminated, _, infos = super().step(actions)
        return observations, rewards, terminated, dict.fromkeys(actions, True), infos | {"b": {"action_mask": [0, 0]}}


def test_flags_end_an_episode_and_a_final_mask_is_freed_agent_by_agent():
    env = partial(Careless, masks={"a": [0, 1], "b": [1, 1]})
    (rollout,) = batches_of(A2C, env, 1, {"rollout_steps": 1})
    assert rollout["truncated"][0, 0]
    assert rollout["action_mask"][0, 1, :2].tolist() == [[False, True], [True, True]]
    assert rollout["global_state"][0, 1].tolist() == [0, 0, 1, 1]
    (rollout,) = batches_of(A2C, env, 1, {"rollout_steps": 1}, use_global_state=False)
    assert rollout["global_state"][0, 1].tolist() == [1, 1, 0]


@pytest.mark.parametrize("name", ["Foraging-5x5-2p-1f-v3", "rware-tiny-2ag-v2"])
def test_a_time_out_is_a_truncation(name):
    env = EnvRecipe(name).make()
    env.reset(seed=0)
    while not any(flags := env.step((np.zeros(2),))[2:4]):
        pass
    assert flags == (False, True)
