import numpy as np
import pytest
from pettingzoo.test import parallel_api_test, parallel_seed_test

from rl_lightning import ConfigError
from rl_lightning.envs.tasks.matrix_game import MatrixGame
from rl_lightning.envs.tasks.predator_prey import CATCH, LEFT, RIGHT, STAY, PredatorPrey


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("task", [MatrixGame, PredatorPrey, lambda: PredatorPrey(size=4, predators=6, prey=3)])
def test_tasks_pass_the_pettingzoo_api_test(task):
    parallel_api_test(task(), num_cycles=300)
    parallel_seed_test(task)


def test_any_payoff():
    env = MatrixGame(np.arange(24).reshape(2, 3, 4))
    env.reset()
    assert sum(env.step({"agent_0": 1, "agent_1": 0, "agent_2": 3})[1].values()) == 15
    assert env.action_space("agent_2").n == 4
    with pytest.raises(ConfigError, match="an axis per agent"):
        MatrixGame([[1, 2], [3]])


def hunt(predators, prey, actions, **arguments):
    """One step from the given cells of a 10×10 grid, numbered row by row."""
    env = PredatorPrey(predators=len(predators), prey=len(prey), **arguments)
    env.reset(seed=0)
    env.predator_cells, env.prey_cells = dict(zip(env.agents, predators, strict=True)), prey
    observations, rewards, terminated, truncated, _ = env.step(dict(zip(env.agents, actions, strict=True)))
    return env, list(observations.values()), sum(rewards.values()), list(terminated.values()), list(truncated.values())


def test_two_catchers_earn_ten_and_leave_with_their_prey():
    env, _, reward, terminated, _ = hunt([54, 56, 0], [55, 99], [CATCH, CATCH, STAY])
    assert (reward, terminated, env.agents, len(env.prey_cells)) == (
        pytest.approx(10),
        [True, True, False],
        ["predator_2"],
        1,
    )
    assert env.state().sum() == 2


def test_a_lone_catcher_costs_two_and_the_prey_moves_on():
    env, _, reward, terminated, _ = hunt([54, 56], [55], [CATCH, STAY])
    assert (reward, terminated) == (-2, [False, False])
    assert env.prey_cells[0] in (45, 65)


def test_occupied_cells_block_and_a_cornered_prey_stays():
    env, observations, *_ = hunt([1, 10, 2, 50], [0], [LEFT, STAY, LEFT, RIGHT])
    assert (list(env.predator_cells.values()), env.prey_cells) == ([1, 10, 2, 51], [0])
    assert [each["action_mask"].tolist() for each in observations[:3]] == [
        [1, 1, 1, 0, 1, 1],
        [1, 1, 0, 1, 1, 1],
        [1, 1, 1, 0, 1, 0],
    ]
    window = observations[0]["observation"].reshape(5, 5, 3)
    assert np.argwhere(window).tolist() == [[2, 1, 1], [2, 2, 0], [2, 3, 0], [3, 1, 0]]


def test_episodes_end_with_the_last_prey_or_are_truncated():
    assert hunt([54, 56, 0], [55], [CATCH, CATCH, STAY])[3] == [True] * 3
    env, _, _, terminated, truncated = hunt([54, 56], [0], [STAY, STAY], max_steps=1)
    assert (terminated, truncated, env.agents) == ([False] * 2, [True] * 2, [])


def test_the_papers_sizes():
    env = PredatorPrey()
    observations, _ = env.reset(seed=0)
    assert (len(observations), observations["predator_0"]["observation"].shape) == (8, (75,))
    assert env.state().reshape(100, 3).sum(0).tolist() == [8, 8, 0]
