"""A game's policy as an ONNX graph and as an MLflow model."""

import json
from functools import partial

import mlflow
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from pettingzoo.classic import tictactoe_v3

from rl_lightning import ConfigError, ExportError, Game, export_onnx, log_policy, make_policy
from rl_lightning.shipping.check import check_against_policy
from rl_lightning.shipping.flat import FlatPolicy
from tests.envs.test_multi_agent import HYBRID, Shifts
from tests.games.probes import TICTACTOE, UNLIKE_SIDES, Matrix, Unlike, rock, tug, unlike
from tests.games.test_acting import KUHN, QUEEN, REMEMBERS, loaded, play, saved, with_chances
from tests.shipping.test_onnx import session

FLAGS = partial(Unlike, dict.fromkeys("ab", (spaces.Box(0, 1, (3,), bool), spaces.Discrete(3))), told="ab")
WITH_MEMORY = {"model": REMEMBERS, "frame_stack": 2}
GAMES = {
    "booleans": (FLAGS, WITH_MEMORY),
    "unlike sides": (unlike, {"game": Game(sides=UNLIKE_SIDES)}),
    "one side for unlike agents": (unlike, {"normalize_observations": True}),
    "parallel": (partial(Shifts, actions=HYBRID), WITH_MEMORY | {"game": Game(sides=["a", "b", "c"])}),
    "tuples": (tug, {"team_reward": "own"}),
    "frozen": (FLAGS, {"steps": 16, "game": Game(frozen={"a": "random"})}),
}


def flat_form(policy):
    flat = FlatPolicy(policy).eval()
    return flat, torch.no_grad()(lambda inputs: {name: value.numpy() for name, value in flat(inputs).items()})


def queens(count):
    inputs = {"observation.observation": QUEEN["observation"], "action_mask": [True, True], "agent": 0}
    return {name: np.array([value] * count) for name, value in (inputs | {"normal_noise": np.float32([0])}).items()}


def check_draws(run):
    """For a policy that bets 3 times in 10."""
    first, second = run(queens(2000)), run(queens(2000))
    assert first["probabilities"][0] == pytest.approx([0.7, 0.3])
    assert first["action"].mean() == pytest.approx(0.3, abs=0.06)
    assert (first["action"] != second["action"]).any()
    # 70% of normal values are below 0.524.
    given = queens(4) | {"normal_noise": np.float32([[-30], [0.52], [0.53], [30]])}
    assert run(given)["action"].tolist() == [0, 0, 1, 1]
    assert run(given | {"action_mask": np.eye(2, dtype=bool)[[1, 1, 0, 0]]})["action"].tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize("name", GAMES)
def test_the_tensor_form_of_any_game_plays_as_the_policy_does(name):
    env, arguments = GAMES[name]
    check_against_policy(*flat_form(loaded(env, **arguments)))


@pytest.mark.parametrize("name", ["booleans", "unlike sides"])
def test_any_game_goes_to_onnx(name):
    env, arguments = GAMES[name]
    assert "normal_noise" in export_onnx(loaded(env, **arguments), "policy.onnx")


def test_a_graph_draws_where_information_is_hidden_even_with_blank_noise():
    tensors = export_onnx(with_chances(make_policy("ppo", KUHN, hidden_sizes=[]), [0.7, 0.3]), "policy.onnx")
    assert list(tensors) == [*queens(1), "action", "probabilities"]
    check_draws(run := session())
    metadata = onnxruntime.InferenceSession("policy.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(metadata["agents"]) == ["player_0", "player_1"]
    with pytest.raises(Exception, match="INVALID_ARGUMENT"):
        run(queens(1) | {"agent": np.array([2])})


def test_a_graph_plays_a_board_game_from_the_movers_observation_alone():
    policy = loaded(TICTACTOE, frame_stack=2)
    tensors, run = export_onnx(policy, "policy.onnx"), session()
    blank = FlatPolicy(policy).blank_inputs(1)
    memory = {name: np.zeros_like(blank[name]) for name in tensors if name.startswith("memory.")}
    for agent, seen, action in play(env := tictactoe_v3.env(), policy, 0):
        inputs = {"observation.observation": seen["observation"][None], "action_mask": seen["action_mask"][None] > 0}
        given = run(inputs | memory | {"agent": np.array([env.possible_agents.index(agent)])})
        memory = {name: given[f"next_{name}"] for name in memory}
        assert given["action"][0] == given["probabilities"][0].argmax() == action


def test_an_agent_that_was_always_frozen_has_no_inputs_or_outputs():
    flat, run = flat_form(loaded(Matrix, 16, game=Game(frozen={"right": rock})))
    assert list(inputs := flat.blank_inputs(1)) == ["observation.left", "alive", "normal_noise"]
    assert list(run(inputs)) == ["action.left", "probabilities.left"]


@pytest.mark.parametrize("output", ["action", "probabilities"])
def test_the_check_notices_best_moves_in_place_of_draws_and_wrong_probabilities(output):
    flat, run = flat_form(with_chances(make_policy("ppo", KUHN), [0.6, 0.4]))

    def spoiled(inputs):
        chances = (outputs := run(inputs))["probabilities"]
        return outputs | {output: chances.argmax(1) if output == "action" else chances.round()}

    with pytest.raises(ExportError, match=f", {output} is"):
        check_against_policy(flat, spoiled)


def test_an_mlflow_model_draws_and_refuses_an_agent_that_it_cannot_play(database, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{database}")
    trainer = saved(KUHN)
    with_chances(trainer.lightning_module.policy, [0.7, 0.3])
    trainer.save_checkpoint("game.ckpt")
    model = mlflow.pyfunc.load_model(log_policy("game.ckpt"))
    check_draws(model.predict)
    with pytest.raises(ConfigError, match="index among"):
        model.predict(queens(1) | {"agent": np.array([-1])})
    flat = FlatPolicy(loaded(FLAGS, **GAMES["frozen"][1]))
    model = mlflow.pyfunc.load_model(log_policy("game.ckpt"))
    assert list(model.predict(flat.blank_inputs(1))) == ["action.b", "probabilities.b"]
    with pytest.raises(ConfigError, match="never learned to play a"):
        model.predict(flat.blank_inputs(1) | {"agent": np.array([0])})
