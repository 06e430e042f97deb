"""Any space trains, tests, saves and acts, with the env's exact nesting, shapes and dtypes."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from lightning_utilities import apply_to_collection

from rl_lightning import DQN, PPO, SAC, TD3, ConfigError, EnvError, load_policy
from rl_lightning.envs.actions import ActionCodec
from rl_lightning.envs.observations import ObservationCodec
from rl_lightning.envs.spaces import Spaces
from tests.probes import UNIT, Masked, Strict, check_action
from tests.support import fit, score, small

FLOAT_MAX = np.finfo(np.float32).max
NESTED = spaces.Dict(
    [
        ("z", spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(0, 1, ())])),
        ("a", spaces.Dict(bits=spaces.MultiBinary(2), box=spaces.Box(-2, 5, (2, 3), np.float64))),
    ]
)
SPACES = [
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([[2, 3], [4, 5]], np.int32, start=[[1, 0], [-2, 0]]),
    spaces.MultiBinary((2, 2)),
    spaces.Box(-1, 1, ()),
    spaces.Box(-1, 1, (1,)),
    spaces.Box(-3, 7, (2, 3), np.int16),
    NESTED,
]
OBSERVATIONS = [spaces.Box(0, 255, (9, 12, 3), np.uint8), spaces.Box(0, 1, (5, 5, 2), bool)]
BOUNDS = spaces.Box(np.float32([-np.inf, 0, -FLOAT_MAX, 2]), np.float32([np.inf, np.inf, FLOAT_MAX, 2]))


@pytest.mark.parametrize(
    ("observations", "actions"),
    [*((space, space) for space in SPACES), *((space, BOUNDS) for space in OBSERVATIONS)],
    ids=str,
)
@pytest.mark.parametrize("vector", [False, True])
def test_any_space_from_training_to_deployment(observations, actions, vector):
    single = partial(Strict, observations, actions)
    env = partial(SyncVectorEnv, [lambda: ScalarsAsArrays(single())] * 2) if vector else single
    model = small("ppo")
    trainer = fit(model, env, 32, num_envs=2, frame_stack=1 + vector, normalize_observations=True, test_episodes=3)
    assert score(trainer) == 3
    trainer.save_checkpoint("policy.ckpt")
    policy = load_policy("policy.ckpt")
    assert (policy.spaces.observation.space, policy.spaces.action.space) == (observations, actions)
    for deterministic in (True, False):
        check_action(actions, policy.act(observations.sample(), deterministic=deterministic))


class ScalarsAsArrays(gym.ActionWrapper):
    """Gymnasium's own unbatching turns a Box of shape () into a scalar."""

    def action(self, action):
        return apply_to_collection(action, np.floating, np.asarray)


def test_an_offset_holds_in_warm_up_and_in_observations():
    space = spaces.Discrete(3, start=-1)
    env = Strict(space, space)
    trainer = fit(DQN(warmup_steps=56), lambda: env, 60)
    assert set(env.actions) == {-1, 0, 1}
    assert set(trainer.datamodule.buffer.sample(100)["observation"].flat) == {0, 1, 2}


def test_actions_span_their_bounds_and_keep_the_scale_of_a_missing_one():
    codec = ActionCodec(spaces.Tuple([spaces.Box(10, 14, (2,)), spaces.Discrete(3, start=4), BOUNDS]))
    bounded, choice, rest = codec.decode(np.float32([[2, -0.5, 9, -3, -3, 3, 0.3]]))[0]
    assert (bounded.tolist(), choice, rest.tolist()) == ([11, 14], 6, [-3, 0, 3, 2])


def test_the_order_of_entries_comes_from_the_space():
    codec = ObservationCodec(spaces.Dict([("b", UNIT), ("a", UNIT)]))
    columns = codec.allocate(1)
    codec.write(columns, 0, {"a": [1.0], "extra": "ignored", "b": [0.5]})
    assert [(name, column.item()) for name, column in columns.items()] == [("observation.b", 0.5), ("observation.a", 1)]


@pytest.mark.parametrize(
    ("space", "kind"),
    [
        (spaces.Box(0, 255, (84, 84, 3), np.uint8), "pixels"),
        (spaces.Box(0, 255, (84, 84), np.uint8), "pixels"),
        (spaces.Box(0, 255, (4, 84, 84, 3), np.uint8), "pixels"),
        (spaces.Box(0, 1, (10, 10, 4), bool), "grid"),
        (spaces.Box(0, 1, (3, 32, 32)), "grid"),
        (spaces.Box(0, 255, (128,), np.uint8), "vector"),
        (spaces.Box(-1, 1, (5, 5)), "vector"),
        (spaces.Box(-1, 1, (2, 2, 2)), "vector"),
    ],
)
def test_images_and_grids_are_recognised(space, kind):
    assert ObservationCodec(space).entries[0].kind == kind


def test_an_unusable_entry_is_named_with_how_to_drop_it():
    env = partial(Strict, spaces.Dict(position=UNIT, task=spaces.Dict(mission=spaces.Sequence(UNIT))))
    with pytest.raises(
        ConfigError, match=r"observation.task.mission is a Sequence.*drop_observations '\[task.mission\]'"
    ):
        fit(small("ppo"), env, 8)
    with pytest.raises(ConfigError, match=r"Did you mean 'task\.mission'"):
        fit(small("ppo"), env, 8, drop_observations=["task.mision"])
    assert score(fit(small("ppo"), env, 8, drop_observations=["task.mission"], test_episodes=1)) == 3


@pytest.mark.parametrize(
    ("algorithm", "actions", "message"),
    [
        (SAC, BOUNDS, r"action\[0\], action\[1\], action\[2\] lacks"),
        (TD3, spaces.Discrete(2), "Use PPO, A2C, DQN, SAC or DreamerV3"),
        (SAC, spaces.MultiDiscrete([2, 2]), "Use PPO, A2C or DreamerV3"),
        (DQN, UNIT, "Use PPO, A2C, SAC, TD3, DDPG, TQC, XQC"),
        (DQN, spaces.MultiDiscrete([2, 2]), "Use PPO"),
        (PPO, spaces.Dict(say=spaces.Text(3)), "action.say is a Text space"),
    ],
)
def test_an_action_space_that_cannot_work_is_refused_before_the_first_step(algorithm, actions, message):
    env = Strict(UNIT, actions)
    with pytest.raises(ConfigError, match=message):
        fit(algorithm(), lambda: env, 100)
    assert not env.actions


@pytest.mark.parametrize("name", ["sac", "td3", "tqc", "xqc"])
def test_the_critics_take_any_bounded_box(name):
    actions = spaces.Box(np.float32([[0, 2], [-9, -1]]), np.float32([[1, 2], [-8, 300]]))
    assert score(fit(small(name), partial(Strict, NESTED, actions), 40, test_episodes=1)) == 3


@pytest.mark.parametrize(
    "mask", [[1, 0, 0, 1, 1], (np.array([1, 0]), np.array([0, 1, 1])), {"move": ([1, 0], [0, 1, 1]), "speed": None}]
)
def test_a_mask_may_be_flat_or_nested(mask):
    codec = ActionCodec(spaces.Dict(move=spaces.MultiDiscrete([2, 3]), speed=UNIT))
    assert codec.flatten_mask(mask).tolist() == [True, False, False, True, True]


class BadMask(Masked):
    def __init__(self, replacement):
        super().__init__("info")
        self.replacement = replacement

    def step(self, action):
        return *super().step(action)[:4], self.replacement


@pytest.mark.parametrize(
    ("info", "message"),
    [
        ({"action_mask": [0] * 5}, "allows no action"),
        ({"action_mask": [1] * 4}, "has 4 entries, but Discrete.5. has 5"),
        ({}, "some observations but not others"),
    ],
)
def test_a_bad_mask_is_an_error_while_the_episode_goes_on(info, message):
    with pytest.raises(EnvError, match=f"Env 0: .*{message}.*at step 1"):
        fit(small("ppo"), partial(BadMask, info), 8)


@pytest.mark.parametrize(
    ("space", "observation", "message"),
    [
        (spaces.Box(0, 1, (2, 3)), np.zeros((3, 2)), r"has shape \(3, 2\), but its space says \(2, 3\)"),
        (spaces.Box(0, 1, (3,)), 0.5, "has shape"),
        (spaces.Dict(a=UNIT), {}, r"observation\.a is missing"),
        (spaces.Discrete(3), 3, "is 3, outside its space"),
        (spaces.Box(0, 255, (2,), np.uint8), np.array([1, 0.5]), "holds 0.5, but its space is of uint8"),
        (spaces.Discrete(3), 1.5, "holds 1.5"),
        (UNIT, None, "must hold numbers"),
    ],
)
def test_an_observation_that_breaks_its_space_is_named(space, observation, message):
    env = Strict(space)
    env.reset = lambda seed: (observation, {})
    with pytest.raises(EnvError, match=message):
        fit(small("ppo"), lambda: env, 8)


def test_a_saved_description_is_plain_and_small():
    description = Spaces.of(spaces.Box(0, 255, (210, 160, 3), np.uint8), NESTED).describe()
    assert len(repr(description)) < 1000
    assert Spaces.rebuild(description).describe() == description
