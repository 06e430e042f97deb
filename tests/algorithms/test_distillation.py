import shutil
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from rl_lightning import PPO, CheckpointError, ConfigError, Distillation, Spaces, load_policy
from rl_lightning.runtime.checkpoint import TEACHER, read_checkpoint
from rl_lightning.shipping.flat import FlatPolicy
from tests.algorithms.test_groups import Privileged, box
from tests.probes import Masked, Strict
from tests.simulators import IsaacLab, Mjlab
from tests.support import STUDENT, quiet_trainer, same_weights, small, small_data


def train(model, path, ckpt_path=None, **data):
    trainer = quiet_trainer()
    trainer.fit(model, small_data("ppo", **{"env": Privileged, "total_steps": 16} | data), ckpt_path=ckpt_path)
    trainer.save_checkpoint(path)
    return model


def test_a_student_finds_a_linear_teacher_and_leaves_it_as_it_was():
    linear = {"hidden_sizes": [], "orthogonal_init": False, "actor_observations": ["body"]}
    teacher = train(small("ppo", **linear), "teacher.ckpt", normalize_observations=True).policy
    student = Distillation(teacher="teacher.ckpt", lr=0.03, lr_schedule="linear", rollout_steps=4, epochs=4, **linear)
    train(student, "student.ckpt", total_steps=320, normalize_observations=False)
    seen = [Privileged().reset(seed=seed)[0] for seed in range(20)]
    actions = teacher.act_batch(seen)
    assert actions.std() > 0.1
    np.testing.assert_allclose(student.policy.act_batch(seen), actions, atol=0.01)
    assert same_weights(student.policy.teacher.policy, teacher)


@pytest.mark.parametrize(("env", "arguments"), [("Pendulum-v1", {"recurrent": True}), (Masked, {})])
def test_each_step_is_labelled_as_the_teacher_would_act_through_its_episode(env, arguments):
    kwargs = {"max_episode_steps": 5} if arguments else {}
    train(small("ppo", orthogonal_init=False, **arguments), "teacher.ckpt", env=env, frame_stack=2)
    teacher, batches = load_policy("teacher.ckpt"), []

    class Watching(Distillation):
        def loss(self, batch):
            batches.append(batch)
            return super().loss(batch)

    student = Watching(teacher="teacher.ckpt", rollout_steps=7, update_steps=4)
    train(student, "student.ckpt", env=env, env_kwargs=kwargs, total_steps=28, normalize_observations=False)
    assert [batch["valid"].shape[1] for batch in batches] == [4, 3, 4, 3]
    steps, memory = {name: torch.cat([batch[name] for batch in batches], 1) for name in batches[0]}, None
    for time in range(14):
        seen = {name: column[:, time] for name, column in steps.items()}
        action, memory = teacher(seen, memory or teacher.initial_memory(2), deterministic=True)
        torch.testing.assert_close(steps["label"][:, time], action)


@pytest.mark.parametrize(
    ("bound", "huber", "loss"), [(1, False, 1 / 3 + 3), (np.inf, False, 14), (np.inf, True, 8.5 / 3)]
)
def test_beyond_a_bound_any_action_is_as_good_as_the_teachers(bound, huber, loss):
    student = Distillation(hidden_sizes=[], value_coef=0, huber=huber)
    student.build_for(Spaces.of(box(1), gym.spaces.Box(-bound, bound, (1,))))
    nn.init.ones_(student.policy.network.actor.head.output_layers[0].weight)
    columns = {"observation": torch.tensor([[[2.0], [0], [2]]]), "label": torch.tensor([[[3.0], [5], [-2]]])}
    rest = dict.fromkeys(("value", "target"), torch.zeros(1, 3)) | {"valid": torch.ones(1, 3, dtype=torch.bool)}
    assert student.loss(columns | rest)[0].item() == pytest.approx(loss)


class Delayed(Privileged):
    """Its secret is what the body showed a step ago."""

    def __init__(self):
        self.observation_space = gym.spaces.Dict(body=box(1), secret=box(1))

    def reset(self, **arguments):
        self.last = np.zeros(1, np.float32)
        return self.recall(*super().reset(**arguments))

    def step(self, action):
        return self.recall(*super().step(action))

    def recall(self, observation, *rest):
        seen, self.last = {"body": observation["body"] / 9, "secret": self.last}, observation["body"] / 9
        return seen, *rest


def test_a_recurrent_student_recalls_what_only_the_teacher_is_shown():
    teacher = small("ppo", hidden_sizes=[])
    teacher.build_for(Spaces.of(box(1), Privileged.action_space))
    nn.init.ones_(teacher.policy.network.actor.head.output_layers[0].weight)
    train(teacher, "teacher.ckpt", env=partial(Strict, box(1), Privileged.action_space), total_steps=0)
    keys = {"teacher_observations": ["secret"], "actor_observations": ["body"]}
    student = Distillation(
        teacher="teacher.ckpt",
        lr=0.02,
        rollout_steps=5,
        epochs=4,
        hidden_sizes=[],
        recurrent=True,
        recurrent_size=8,
        **keys,
    )
    train(student, "student.ckpt", env=Delayed, total_steps=1200, num_envs=8)
    policy = load_policy("student.ckpt")
    actions = [policy.act({"body": [value]})[0] for value in (0.6, -0.5, 0.0)]
    assert actions == pytest.approx([0, 0.6, -0.5], abs=0.15)
    assert list(FlatPolicy(policy).blank_inputs(1)) == ["observation.body", "memory.state", "memory.started"]


def test_its_checkpoint_resumes_without_the_teachers_file_and_starts_ppo(cli):
    shutil.copy(STUDENT["teacher"], "teacher.ckpt")

    def run(steps, path, ckpt_path=None):
        torch.manual_seed(0)
        return train(
            small("distillation", teacher="teacher.ckpt"), path, ckpt_path, env="Pendulum-v1", total_steps=steps
        )

    whole, half = run(32, "whole.ckpt"), run(16, "half.ckpt")
    Path("teacher.ckpt").unlink()
    assert same_weights(run(32, "resumed.ckpt", "half.ckpt"), whole)
    assert TEACHER in read_checkpoint("resumed.ckpt")
    code, _, err = cli(
        "fit --model PPO --init_from half.ckpt --data.total_steps 0 --run_dir ppo --trainer.logger false"
    )
    assert code == 0, err
    assert same_weights(PPO.load_from_checkpoint("ppo/last.ckpt").policy, half.policy)
    with pytest.raises(CheckpointError, match="Set share_encoder to false"):
        small("ppo", share_encoder=True, recurrent=True, recurrent_size=4).load_weights("half.ckpt")


def test_a_simulators_teacher_group_stands_for_what_the_teacher_learned_from():
    class Taught(Mjlab):
        KEYS = ("policy", "teacher")

    train(small("ppo"), "teacher.ckpt", env=IsaacLab)
    student = train(Distillation(teacher="teacher.ckpt", rollout_steps=4), "student.ckpt", env=Taught)
    assert student.policy.teacher.sources == {"observation.policy": "observation.teacher"}
    assert student.policy.spaces.actor.names == ["observation.policy"]


def test_a_teachers_own_code_runs_only_when_trusted():
    train(small("ppo", encoder=nn.Linear(3, 2)), "teacher.ckpt", env="Pendulum-v1", total_steps=0)
    with pytest.raises(CheckpointError, match="trust_teacher"):
        train(Distillation(teacher="teacher.ckpt"), "student.ckpt", env="Pendulum-v1")
    train(Distillation(teacher="teacher.ckpt", trust_teacher=True), "student.ckpt", env="Pendulum-v1")
    with pytest.raises(CheckpointError, match="whatever its teacher names"):
        load_policy("student.ckpt")


@pytest.mark.parametrize(
    ("arguments", "data", "message"),
    [
        ({"teacher": None}, {}, "needs a teacher"),
        ({"teacher": "nowhere.ckpt"}, {}, "Cannot open"),
        ({}, {"env": Privileged}, "acts on observation: vector .3.*teacher_observations"),
        ({}, {"env": partial(Strict, box(3), box(2))}, "differ in their actions"),
        ({"teacher": STUDENT["teacher"].replace("ppo.ckpt", "mappo.ckpt")}, {}, "a team's policy"),
        ({}, {"action_repeat": 2}, "action_repeat 1"),
        ({"entropy_coef": 0.1}, {}, "would do nothing"),
    ],
)
def test_a_teacher_that_cannot_teach_is_refused(arguments, data, message):
    with pytest.raises((ConfigError, CheckpointError), match=message):
        train(small("distillation", **arguments), "student.ckpt", **{"env": "Pendulum-v1"} | data)


class Twins(Privileged):
    def __init__(self):
        self.observation_space = gym.spaces.Dict(dict.fromkeys("abcd", box(2)))


@pytest.mark.parametrize(("keys", "sources"), [("ba", "ba"), ("ab", "ba"), ("dc", "dc"), ("cd", "cd")])
def test_a_teachers_keys_are_paired_by_name_or_else_as_they_were_listed(keys, sources):
    train(small("ppo", actor_observations=["b", "a"]), "teacher.ckpt", env=Twins)
    student = train(Distillation(teacher="teacher.ckpt", teacher_observations=list(keys)), "student.ckpt", env=Twins)
    assert [student.policy.teacher.sources[f"observation.{key}"][-1] for key in "ba"] == list(sources)


def test_a_teacher_that_learned_behind_a_normalising_wrapper_is_refused():
    data = {"env": "Pendulum-v1", "wrappers": [gym.wrappers.NormalizeObservation]}
    train(small("ppo"), "teacher.ckpt", **data)
    with pytest.raises(ConfigError, match="behind a NormalizeObservation"):
        train(Distillation(teacher="teacher.ckpt"), "student.ckpt", **data)


def test_a_student_starts_from_its_teachers_weights_with_its_own_noise_and_acts_for_any_number_of_envs():
    train(small("ppo"), "teacher.ckpt")
    (student := Distillation(teacher="teacher.ckpt", hidden_sizes=[8])).load_weights("teacher.ckpt")
    policy = train(student, "student.ckpt").policy
    assert policy.network.actor.head.continuous.log_std.exp().item() == pytest.approx(0.1)
    seen = Privileged().reset(seed=0)[0]
    assert policy.act_batch([seen] * 3)[0] == pytest.approx(policy.act(seen), abs=1e-6)
