from functools import partial

import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from rl_lightning import A2C, EnvDataModule
from tests.probes import Constant, Counter, Drift, in_turn
from tests.support import fit, quiet_trainer, same_weights, score


def evaluate(env, model=None, **arguments):
    return quiet_trainer().test(model or A2C(), EnvDataModule(env, **arguments), verbose=False)[0]


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_short_episodes_are_not_favoured(mode):
    makers = [partial(Constant, 1), partial(Constant, 100)]
    env = partial(SyncVectorEnv, makers, autoreset_mode=mode) if mode else in_turn(*(make() for make in makers))
    assert evaluate(env, num_envs=2, test_episodes=2) == {
        "test/return": 50.5,
        "test/return_std": 49.5,
        "test/length": 50.5,
    }


def test_an_endless_episode_stops_at_the_cap_and_says_so():
    with pytest.warns(UserWarning, match="cut at eval_max_steps=50"):
        assert evaluate(partial(Constant, None), eval_max_steps=50, test_episodes=1)["test/length"] == 50


@pytest.mark.parametrize(("reduction", "cost"), [("sum", 3), ("mean", 1), ("min", 0.5), ("max", 1.5), ("last", 1.5)])
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_figures_from_info(reduction, cost, mode):
    env = partial(SyncVectorEnv, [Counter] * 2, autoreset_mode=mode) if mode else Counter
    results = evaluate(env, test_episodes=3, info_metrics={"cost": reduction, "nested.depth": "max"})
    assert results.pop("test/return_std") == 0
    assert results == {"test/return": 6, "test/length": 3, "test/success": 1, "test/cost": cost, "test/nested.depth": 3}


def test_success_is_the_last_report_unless_the_user_says_otherwise():
    assert evaluate(in_turn(Counter(3), Counter(4)), num_envs=2, test_episodes=2)["test/success"] == 0.5
    assert evaluate(partial(Counter, 4), test_episodes=1, info_metrics={"success": "max"})["test/success"] == 1


def test_a_key_that_is_never_reported_is_named():
    with pytest.warns(UserWarning, match="No test episode reported cots"):
        evaluate(Counter, test_episodes=1, info_metrics={"cots": "sum"})


def test_every_validation_has_the_same_seeds_on_an_env_with_its_own_settings():
    made = []

    def make(**arguments):
        made.append(Counter(**arguments))
        return made[-1]

    trainer = fit(
        A2C(), make, 30, env_kwargs={"length": 2}, eval_env_kwargs={"length": 4}, val_every=10, val_episodes=2
    )
    training, validation = made
    assert (training.length, trainer.callback_metrics["val/length"]) == (2, 4)
    assert validation.seeds == validation.seeds[:2] * 3


def test_no_second_env_is_built_without_validation():
    assert fit(A2C(), in_turn(Constant()), 10, val_every=0).global_step == 10


def test_episodes_do_not_depend_on_how_many_envs_play_them():
    model, rows = A2C(), []
    for count in (1, 3):
        evaluate("CartPole-v1", model, test_episodes=5, num_eval_envs=count)
        rows.append(model.episodes)
    assert rows[0] == rows[1]
    assert [row["episode"] for row in rows[0]] == [0, 1, 2, 3, 4]


def test_statistics_are_frozen_in_evaluation():
    model = A2C()
    trainer = fit(model, partial(Drift, 1000), 50, normalize_observations=True, test_episodes=2)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    score(trainer)
    assert same_weights(before, model)
