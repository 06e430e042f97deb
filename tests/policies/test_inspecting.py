"""Acting on a batch of envs, and the probabilities and values behind an action."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch

from rl_lightning import DQN, PPO, SAC, ConfigError, Spaces, load_policy, make_policy
from tests.support import SMALL, bare_env, fit, small

VECTOR = gym.spaces.Box(-1, 1, (3,))
SEEN = np.float32([[0.1, 0.2, 0.3], [-0.5, 0, 0.5]])


def policy_of(model, action, observation=VECTOR, **prepared):
    model.build_for(replace(Spaces.of(observation, action), **prepared))
    return model.policy


def small_policy(name, **overrides):
    return make_policy(name, SMALL[name][2], **SMALL[name][1] | {"hidden_sizes": [8]} | overrides)


def constant(layer, values):
    layer.weight.data.zero_()
    layer.bias.data.copy_(torch.tensor(values))


class Pays(gym.Env):
    observation_space, action_space = VECTOR, gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return SEEN[0], {}

    def step(self, action):
        return SEEN[0], self.np_random.uniform(900, 1100), True, False, {}


def test_each_env_of_a_batch_has_its_own_memory():
    space = gym.spaces.Dict(at=VECTOR, gear=gym.spaces.Discrete(3, start=1))
    action = gym.spaces.Dict(kind=gym.spaces.Discrete(2, start=5), amount=VECTOR)
    policy = policy_of(PPO(recurrent=True, orthogonal_init=False), action, space, frame_stack=2)
    batches = [gym.vector.utils.batch_space(space, 2).sample() for _ in range(4)]
    values, actions = [], []
    for step, batch in enumerate(batches):
        values.append(policy.value_of(batch, first=[False, step == 2]))
        actions.append(policy.act_batch(batch, first=[False, step == 2]))
    assert actions[0] in gym.vector.utils.batch_space(action, 2)
    with pytest.raises(ConfigError, match="remembers 2 envs"):
        policy.act(space.sample())
    for env in range(2):
        for step, batch in enumerate(batches):
            if step in (0, 2 * env):
                policy.reset()
            seen = {key: value[env] for key, value in batch.items()}
            assert policy.value_of(seen) == pytest.approx(values[step][env], abs=1e-5)
            assert policy.act(seen)["amount"] == pytest.approx(actions[step]["amount"][env], abs=1e-5)


@pytest.mark.parametrize("name", SMALL)
def test_every_policy_acts_on_a_list_as_it_does_alone(name):
    policy, env = small_policy(name), bare_env(SMALL[name][2])
    observations, alone = [env.reset(seed=seed)[0] for seed in range(2)], []
    for seed, observation in enumerate(observations):
        policy.reset(seed)
        alone.append(policy.act(observation))
    policy.reset([0, 1])
    for together, single in zip(policy.act_batch(observations), alone, strict=True):
        assert together == pytest.approx(single, abs=1e-4)


def test_probabilities_follow_the_mask_for_each_variable():
    policy = policy_of(PPO(), gym.spaces.MultiDiscrete([2, 3]))
    constant(policy.network.actor.head.discrete[-1], np.log([1, 3, 1, 1, 2]))
    masks = np.array([[1, 1, 1, 1, 1], [1, 1, 0, 1, 1]])
    expected = np.array([[1 / 4, 3 / 4, 1 / 4, 1 / 4, 1 / 2], [1 / 4, 3 / 4, 0, 1 / 3, 2 / 3]])
    assert policy.probabilities_of(SEEN, masks) == pytest.approx(expected)
    assert policy.probabilities_of(SEEN[1], masks[1]) == pytest.approx(expected[1])
    assert np.exp(policy.log_prob_of(SEEN, np.array([[1, 0], [0, 2]]), masks)) == pytest.approx([3 / 16, 1 / 6])


@pytest.mark.parametrize(
    "model", [PPO(initial_std=0.2), SAC(hidden_sizes=[4], orthogonal_init=True)], ids=["ppo", "sac"]
)
def test_a_density_integrates_to_one_in_the_envs_units(model):
    policy, actions = policy_of(model, gym.spaces.Box(10, 30, (1,))), np.linspace(10, 30, 401)[:, None]
    assert np.exp(policy.log_prob_of(SEEN[[0] * 401], actions)).sum() * 0.05 == pytest.approx(1, abs=0.01)


def test_action_values_leave_out_illegal_actions():
    policy = policy_of(DQN(), gym.spaces.Discrete(3))
    constant(policy.network.head, [1.0, 3, 2])
    policy.reward_unit.unit = 10
    assert policy.action_values_of(SEEN[0], [1, 0, 1]).tolist() == [10, -np.inf, 20]
    assert policy.value_of(SEEN, [[1, 0, 1], [1, 1, 1]]).tolist() == [20, 30]


@pytest.mark.parametrize("normalize_rewards", ["auto", True])
def test_a_loaded_policys_value_is_in_the_envs_units(normalize_rewards):
    model = small("a2c", lr=0.03, lr_schedule="linear", rollout_steps=1, gamma=0)
    trainer = fit(model, Pays, 2400, num_envs=16, normalize_rewards=normalize_rewards)
    trainer.save_checkpoint("a.ckpt", weights_only=True)
    # A running scale clips what is over 10 deviations, and a deviation of these rewards is 58.
    expected = 577 if normalize_rewards is True else 1000
    assert load_policy("a.ckpt").value_of(SEEN[0]) == pytest.approx(expected, rel=0.1)


def test_a_central_critic_gives_the_values_that_it_trains_on():
    env, model = bare_env(SMALL["qmix"][2]), PPO(central_critic=True, recurrent=True)
    model.build_for(small_policy("qmix").spaces)
    observation, policy = env.reset(seed=0)[0], model.policy
    model.value_scale.update(torch.tensor([10.0, 30.0]))
    with pytest.raises(ConfigError, match="needs global_state"):
        policy.value_of(observation)
    values, state = policy.value_of(observation, global_state=env.state()), torch.tensor(env.state()).float().flatten()
    with torch.no_grad():
        inputs = torch.cat([state.expand(len(values), -1), torch.eye(len(values))], 1)
        outputs = policy.network.critic.head(policy.network.critic.encoder({"observation.critic": inputs}))
    assert values == pytest.approx(20 + 10 * outputs.flatten().numpy(), rel=1e-3)
    chances, action = policy.probabilities_of(observation), dict.fromkeys(observation, 0)
    assert policy.log_prob_of(observation, action) == pytest.approx(np.log(chances[:, 0]))


def test_dreamer_acts_on_its_likeliest_choice():
    policy, seen = small_policy("dreamerv3"), np.float32([0.1, 0.5, -0.1, 1])
    assert policy.value_of(seen) == pytest.approx(0, abs=1e-3)
    assert policy.probabilities_of(seen).argmax() == policy.act(seen)


@pytest.mark.parametrize(
    ("name", "ask", "message"),
    [
        ("dqn", lambda policy: policy.probabilities_of(np.zeros(4)), "no probabilities. It answers value_of"),
        ("sac", lambda policy: policy.value_of(SEEN), "SquashedGaussianPolicy has no value"),
        ("sac", lambda policy: policy.probabilities_of(SEEN), "log_prob_of gives"),
        ("sac", lambda policy: policy.log_prob_of(SEEN, [0.0]), "1 actions for 2"),
        ("tdmpc", lambda policy: policy.action_values_of(SEEN), "It only acts"),
        ("sac", lambda policy: policy.act(SEEN), "use act_batch"),
        ("sac", lambda policy: policy.act_batch(SEEN[0]), "use act"),
        ("sac", lambda policy: policy.act_batch(SEEN, first=[True]), "1 flags for 2"),
        ("sac", lambda policy: policy.act_batch(SEEN * [[1], [np.nan]]), "Env 1: observation"),
    ],
)
def test_what_a_policy_cannot_answer_is_refused_by_name(name, ask, message):
    with pytest.raises(ConfigError, match=message):
        ask(small_policy(name))
