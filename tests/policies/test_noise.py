"""The noise that diffusion and planning take for their best actions."""

from functools import partial

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

from rl_lightning import ConfigError, make_policy, rollout
from rl_lightning.data.evaluation import Evaluation
from rl_lightning.envs.making import EnvRecipe, start_envs
from tests.probes import Constant
from tests.support import SMALL


class Echo(Constant):
    """Always the same, and pays its action. So only a policy's noise can tell two episodes apart."""

    def __init__(self):
        super().__init__(length=4, continuous=True)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(action[0]), *rest


@pytest.fixture(params=["diffusion", "tdmpc", "tdmpc2"])
def policy(request):
    proposals = {} if request.param == "diffusion" else {"num_policy_samples": 0, "num_samples": 16}
    return make_policy(request.param, Echo, hidden_sizes=[8], **SMALL[request.param][1] | proposals)


def evaluate(policy, num_envs, env=Echo):
    envs = start_envs(EnvRecipe(env), num_envs)
    return [row for rows in Evaluation(envs, policy, "test", 6, 0, 0, 100, True, {}, lambda: None) for row in rows]


def returns(rows):
    return [row["return"] for row in rows]


def test_each_episode_has_the_noise_of_its_seed(policy):
    rows = evaluate(policy, 1)
    assert len(set(returns(rows))) > 3
    same = pytest.approx(returns(rows), abs=1e-4)
    assert returns(evaluate(policy, 4)) == same
    assert returns(evaluate(policy, 3, partial(SyncVectorEnv, [Echo] * 3))) == same
    assert [sum(rollout(Echo(), policy, seed=row["seed"]).rewards) for row in rows] == same


def test_a_batch_takes_one_seed_or_one_for_each_env(policy):
    def play(seed):
        policy.reset(seed)
        return policy.act_batch([Echo().reset()[0]] * 12).ravel().tolist()

    assert play(7) == pytest.approx(play([7] * 12)) != play(range(12))
    with pytest.raises(ConfigError, match="3 seeds for 12 observations"):
        play([7, 8, 9])


def test_episodes_with_no_seed_share_one_stream(policy):
    first, seeded, again = (np.ravel(rollout(Echo(), policy, seed=seed).actions).tolist() for seed in (None, 7, None))
    assert first == again != seeded
