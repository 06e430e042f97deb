"""An exported graph, run by onnxruntime alone, plays as the policy does."""

from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

from rl_lightning import EnvDataModule, ExportError, Policy, export_onnx, load_policy, make_policy
from rl_lightning.cli import main
from rl_lightning.envs.spaces import Spaces
from rl_lightning.shipping import flat
from tests.probes import Masked, Strict, check_action
from tests.support import SMALL, fit, quiet_trainer, small, small_data


def shaken(policy):
    """Fresh heads give zeros, which would tie every choice."""
    for weight in policy.parameters():
        weight.data.add_(0.2 * torch.randn_like(weight))
    return policy


def session(path="policy.onnx"):
    runner = onnxruntime.InferenceSession(path)
    names = [output.name for output in runner.get_outputs()]
    return lambda inputs: dict(zip(names, runner.run(None, inputs), strict=True))


def test_the_command_puts_normalisation_and_scaling_inside(capsys):
    far = gym.wrappers.TransformObservation
    env = lambda: far(gym.make("Pendulum-v1"), lambda x: x + 1000, spaces.Box(990, 1010, (3,)))  # noqa: E731
    fit(small("sac"), env, 60, normalize_observations=True).save_checkpoint("sac.ckpt")
    main(["export", "--ckpt_path", "sac.ckpt", "--output", "out/policy.onnx"])
    assert "observation  float32[batch, 3]\n  action       float32[batch, 1]" in capsys.readouterr().out
    policy, observations = load_policy("sac.ckpt"), np.float32(1000 + np.random.default_rng(0).normal(size=(50, 3)))
    actions = session("out/policy.onnx")({"observation": observations})["action"]
    np.testing.assert_allclose(actions, [policy.act(each) for each in observations], atol=1e-4)
    assert actions.std() > 0.01
    assert str(Path(__file__).parents[2]).encode() not in Path("out/policy.onnx").read_bytes()


def test_stacked_boolean_frames_export():
    model = small("a2c")
    fit(model, partial(Strict, spaces.Box(0, 1, (3,), bool), spaces.Discrete(2)), 0, frame_stack=2)
    assert export_onnx(shaken(model.policy), "policy.onnx")["observation"] == "bool[batch, 3]"


def test_nested_spaces_keep_their_keys_offsets_and_bounds_and_memory_is_explicit():
    observations = spaces.Dict(eye=spaces.Box(0, 255, (6, 6, 3), np.uint8), mode=spaces.Discrete(3, start=-1))
    actions = spaces.Dict(kind=spaces.Discrete(3, start=-1), amount=spaces.Box(0.1, 0.3, (2, 2), np.float64))
    model = small("ppo", recurrent=True, channels=[2], image_features=4)
    fit(model, partial(Strict, observations, actions), 0, frame_stack=2)
    policy = shaken(model.policy)
    tensors = export_onnx(policy, "policy.onnx")
    assert list(tensors)[:2] == ["observation.eye", "observation.mode"]
    assert tensors["action.amount"] == "float32[batch, 2, 2]"
    run, runner = session(), onnxruntime.InferenceSession("policy.onnx")
    dtypes = {"tensor(float)": np.float32, "tensor(uint8)": np.uint8, "tensor(int64)": np.int64, "tensor(bool)": bool}
    memory = {each.name: np.zeros([1, *each.shape[1:]], dtypes[each.type]) for each in runner.get_inputs()[2:]}
    for _ in range(6):
        seen = observations.sample()
        given = run({f"observation.{key}": np.array([value]) for key, value in seen.items()} | memory)
        memory, wanted = {name: given[f"next_{name}"] for name in memory}, policy.act(seen)
        check_action(actions, {"kind": given["action.kind"][0], "amount": np.float64(given["action.amount"][0])})
        assert given["action.kind"][0] == wanted["kind"]
        np.testing.assert_allclose(given["action.amount"][0], wanted["amount"], atol=1e-5)


def test_a_category_outside_its_space_is_not_taken_for_another():
    env = partial(Strict, spaces.MultiDiscrete([3, 2], start=[1, 0]), spaces.Box(-1, 1, (1,)))
    export_onnx(policy := shaken(make_policy("ppo", env)), "policy.onnx")
    run = session()
    inside = np.array([[1, 0], [3, 1]])
    np.testing.assert_allclose(run({"observation": inside})["action"], policy.act_batch(inside), atol=1e-5)
    for outside in ([0, 0], [4, 0], [1, -1], [1, 2]):
        with pytest.raises(Exception, match="input_is_outside_its_space"):
            run({"observation": np.array([[1, 0], outside])})


def test_a_mask_is_obeyed():
    export_onnx(shaken(make_policy("dqn", Masked)), "policy.onnx")
    inputs = {"observation.position": np.zeros((5, 1), np.float32), "action_mask": np.eye(5, dtype=bool)}
    assert session()(inputs)["action"].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("name", sorted(SMALL.keys() - {"a2c", "dqn", "ppo", "sac", "ddpg", "tqc", "qmix", "tdmpc"}))
def test_the_other_kinds_of_policy_pass_the_check(name):
    model = small(name, **{"sampler": "ddim", "sampling_steps": 2} if name == "diffusion" else {})
    quiet_trainer().fit(model, small_data(name, total_steps=0))
    remembers = any(name.startswith("next_memory.") for name in export_onnx(shaken(model.policy), "policy.onnx"))
    # TD3's noise has a memory, which only exploring needs.
    assert remembers == (name not in ("bc", "iql", "td3", "xqc"))


def test_a_graph_that_acts_otherwise_is_not_written(monkeypatch):
    decode = flat.TensorActions.leaves
    monkeypatch.setattr(flat.TensorActions, "leaves", lambda self, vectors: decode(self, vectors * 0.9))
    Path("policy.onnx").write_text("earlier")
    with pytest.raises(ExportError, match="at step 0, action is"):
        export_onnx(shaken(make_policy("sac", "Pendulum-v1")), "policy.onnx")
    assert Path("policy.onnx").read_text() == "earlier"


def test_what_cannot_be_exported_says_why():
    class Branching(Policy):
        def decide(self, observation, memory, deterministic):
            seen = observation["observation"]
            return seen if seen.sum() > 0 else -seen, memory

    with pytest.raises(ExportError, match=r"Branching cannot go to ONNX: .*branches on a tensor's value.*mlflow"):
        export_onnx(Branching(Spaces.of(Strict().observation_space, Strict().action_space)), "policy.onnx")
    with pytest.raises(ExportError, match=r"100 sampling steps.*--model.sampler ddim"):
        export_onnx(make_policy("diffusion", "Pendulum-v1", hidden_sizes=[8]), "policy.onnx")


def test_a_file_says_which_word_each_index_stands_for(cli):
    Path("log.csv").write_text("episode,x,action\n0,1,off\n0,2,light\n1,3,heavy\n1,4,off\n")
    (trainer := quiet_trainer()).fit(small("bc"), EnvDataModule(demonstrations="log.csv", total_steps=0, val_every=0))
    trainer.save_checkpoint("words.ckpt")
    _, printed, error = cli("export --ckpt_path words.ckpt")
    assert "In action, 0 is 'heavy', 1 is 'light', 2 is 'off'." in printed, error
    metadata = onnxruntime.InferenceSession("policy.onnx").get_modelmeta().custom_metadata_map
    assert metadata["labels"] == '{"action": ["heavy", "light", "off"]}'
