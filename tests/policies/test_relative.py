"""The learner sees offsets, and everything outside it the env's own values."""

from functools import partial

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
import zarr
from gymnasium.spaces import Box, Dict

from rl_lightning import (
    PPO,
    SAC,
    Baseline,
    ConfigError,
    DemonstrationError,
    EnvDataModule,
    Policy,
    Relative,
    Spaces,
    check,
    collect,
    estimate,
    export_onnx,
    load_policy,
    rollout,
)
from rl_lightning.data.demonstrations.formats import open_recording
from rl_lightning.policies.actor import Actor
from tests.data.demonstrations.writing import table_of, write_zarr
from tests.envs.test_robot_tasks import HUMAN
from tests.runtime.test_resume import resume, stop_at
from tests.shipping.test_flat import checked
from tests.shipping.test_onnx import shaken
from tests.support import batches_of, fit, quiet_trainer, same_weights, small, small_data

ROOM = Box(0, 100, (2,))
ACTIONS = {"origin": "hand", "action_limit": 8}
EVERYTHING = {"relative": ACTIONS | {"observations": ["goals"], "frame_differences": True}, "frame_stack": 2}
SEEN = {"hand": np.float32([50, 97]), "goals": np.float32([10, 20, 30, 40])}


class Arm(gym.Env):
    """The hand goes just where it is told. It starts near a wall, which some of its targets lie beyond."""

    observation_space, action_space = Dict(hand=ROOM, goals=Box(0, 100, (4,))), ROOM

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen, self.age = SEEN | {"goals": self.np_random.uniform(0, 100, 4).astype("f")}, 0
        return self.seen, {}

    def step(self, action):
        assert action in ROOM
        self.seen, self.age = self.seen | {"hand": action.copy()}, self.age + 1
        return self.seen, float(action[0]) / 100, False, self.age == 5, {}


class TensorArms(gym.Env):
    single_observation_space, single_action_space, device = Arm.observation_space, ROOM, "cpu"

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self, num_envs=2):
        self.num_envs = num_envs

    def reset(self, *, seed=None, options=None):
        self.seen = {key: torch.from_numpy(value).repeat(self.num_envs, 1) for key, value in SEEN.items()}
        return self.seen, {}

    def step(self, action):
        self.seen, never = self.seen | {"hand": action.clone()}, torch.zeros(self.num_envs, dtype=torch.bool)
        return self.seen, action[:, 0] / 100, never, never, {"final_obs": self.seen}


def native_arms(num_envs=2):
    return gym.vector.SyncVectorEnv([Arm] * num_envs)


def spaces(frame_stack=1, **relative):
    plain = Spaces.of(Arm.observation_space, ROOM)
    return Spaces(plain.observation, plain.action, frame_stack=frame_stack).relative_to(Relative(**relative))


class Steady(Policy):
    def decide(self, observation, memory, deterministic):
        return torch.tensor([-1.5, 0.5]).expand(len(observation["first"]), 2), memory


@pytest.mark.parametrize(("limit", "target"), [(8, [42, 100]), ([4, 2], [46, 98]), ([8, None], [42, 75])])
def test_an_action_is_the_origin_plus_a_limited_offset_within_the_envs_bounds(limit, target):
    policy = Steady(spaces(origin="hand", action_limit=limit))
    assert policy.act(SEEN) == pytest.approx(target)
    assert policy.act_batch([SEEN, SEEN | {"hand": SEEN["hand"] - [1, 0]}])[:, 0] == pytest.approx(
        target[0] - np.r_[:2]
    )


@pytest.mark.parametrize(
    ("env", "data"),
    [(Arm, {}), (Arm, {"action_repeat": 2}), (Arm, {"num_env_workers": 1}), (native_arms, {}), (TensorArms, {})],
    ids=["single", "repeated", "workers", "native", "tensors"],
)
def test_rows_hold_the_offsets_that_moved_the_env(env, data):
    data = data | {"num_envs": 2, "relative": ACTIONS, "normalize_observations": False}
    (batch,) = batches_of(PPO, env, 16, {"rollout_steps": 8, "batch_size": 8}, **data)
    hand, action, valid = batch["observation.hand"], batch["action"][:, :-1], batch["valid"][:, :-1]
    targets = hand[:, :-1] + 8 * action.clamp(-1, 1)
    assert action.abs().max() > 1, "PPO needs its samples as they were drawn"
    assert targets[valid].max() > 100
    torch.testing.assert_close(hand[:, 1:][valid], targets.clamp(0, 100)[valid])


def recorded_arm(offsets):
    hand = np.random.default_rng(0).uniform(20, 80, (len(offsets), 2)).astype("f")
    return write_zarr(lengths=[len(offsets)], state=None, hand=hand, action=hand + np.float32(offsets))


def test_demonstrations_with_no_env_become_bounded_offsets_and_too_many_clipped_ones_are_refused():
    path = recorded_arm([[2, -4]] * 19 + [[16, 0]])
    table = table_of(path, relative=ACTIONS)
    assert not table.spaces.action.unbounded
    np.testing.assert_allclose(table.columns["action"][-3:], [[0.25, -0.5], [1, 0], [0, 0]], atol=1e-5)
    tight = ACTIONS | {"action_limit": 3}
    with pytest.raises(DemonstrationError, match=r"would clip 100% .* A limit of 13.7 covers 99%"):
        table_of(path, relative=tight)
    assert "would clip 100%" in check(EnvDataModule(demonstrations=path, relative=tight)).faults[-1]


@pytest.mark.skipif(not HUMAN.exists(), reason="RL_LIGHTNING_PUSHT does not name the human demonstrations' folder")
def test_pushts_offsets_convert_back_to_the_recorded_targets_wherever_they_were_not_clipped():
    recorded = zarr.open_group(HUMAN, mode="r")["data"]
    state, targets = recorded["state"][:], recorded["action"][:]
    path = write_zarr(lengths=[len(state)], state=None, action=None)
    for name, values in {"agent_pos": state[:, :2], "action": targets}.items():
        zarr.open_group(path)["data"].create_array(name, data=values)
    table = table_of(path, relative={"origin": "agent_pos", "action_limit": 64})
    restored = Policy(table.spaces).for_env(table.columns["action"], table.columns)[:-1]
    is_whole = np.abs(targets - state[:, :2]) <= 64
    assert is_whole.all(1).mean() == pytest.approx(0.985, abs=1e-3)
    np.testing.assert_allclose(restored[is_whole], targets[is_whole], atol=1e-3)
    np.testing.assert_allclose(np.abs(restored - state[:, :2])[~is_whole], 64, atol=1e-3)


def test_a_recording_holds_targets_and_comes_back_as_offsets():
    policy, data = Steady(spaces(origin="hand", action_limit=[4, 1])), EnvDataModule(Arm)
    collect(data, policy, "arm-v0", episodes=1)
    assert open_recording("arm-v0", "").read(0, "action")[:2] == pytest.approx(np.array([[46, 97.5], [42, 98]]))
    arguments = {"batch_size": 4, "warmup_steps": 0}
    (batch,) = batches_of(SAC, Arm, 1, arguments, demonstrations="arm-v0", offline_steps=1, relative=ACTIONS)
    torch.testing.assert_close(batch["action"][:, 0], torch.tensor([-4 / 8, 0.5 / 8]).expand(4, 2))


def test_networks_see_points_from_the_origin_and_frames_as_standardised_changes():
    normalizer = Policy(spaces(2, origin="hand", observations=["goals"], frame_differences=True)).normalizer
    # Two envs, whose hands move by 1 and by 5, and then come to a final row and a new episode far away.
    hand = np.float32([0, 50, 1, 55, 90])[:, None].repeat(2, 1)
    rows = {"observation.hand": hand, "observation.goals": np.tile(hand, 2), "env": np.array([0, 1, 0, 1, 0])}
    normalizer.update_changes(rows | {"valid": np.arange(5) < 2})
    frames = {"hand": [[10.0, 20], [17, 21]], "goals": [[0.0, 0, 0, 0], [3, 5, 7, 9]]}
    shown = normalizer({f"observation.{key}": torch.tensor([value]) for key, value in frames.items()})
    assert shown["observation.hand"].tolist() == [[[2, -1], [17, 21]]]
    assert shown["observation.goals"].tolist() == [[[0, 1, 2, 3], [-14, -16, -10, -12]]]


@pytest.mark.parametrize(("name", "env"), [("ppo", Arm), ("sac", Arm), ("ppo", TensorArms)])
def test_statistics_are_of_what_networks_see(name, env):
    model = small(name, **{"warmup_steps": 32} if name == "sac" else {})
    fit(model, env, 40, num_envs=2, normalize_observations=True, **EVERYTHING)
    normalizer = model.policy.normalizer
    assert normalizer.moments_of("observation.goals").mean[1::2].max() < -20
    changes = {each.name: each.moments for each in normalizer.changes}
    assert changes["observation.hand"].count == model.steps
    assert 3 < changes["observation.hand"].std[0] < 8
    assert not changes["observation.goals"].variance.any(), "they move only between episodes"


def test_a_run_resumes_exactly_and_its_weights_keep_their_offsets():
    data = {"env": Arm, "total_steps": 48} | EVERYTHING
    L.seed_everything(0)
    quiet_trainer().fit(straight := small("tdmpc", n_action_steps=2), small_data("tdmpc", **data))
    L.seed_everything(0)
    stop_at(36, "tdmpc", model_arguments={"n_action_steps": 2}, **data)
    assert same_weights(resume("tdmpc", {"n_action_steps": 2}, **data).lightning_module, straight)
    with pytest.raises(ConfigError, match=r"built with relative=.*action_limit=8.*the data has.*action_limit=9"):
        resume("tdmpc", {"n_action_steps": 2}, **data | {"relative": EVERYTHING["relative"] | {"action_limit": 9}})

    # Evaluation needs no setting, and each action of a chunk is measured from its own step's observation.
    policy, model = load_policy("half.ckpt"), small("tdmpc", n_action_steps=2)
    quiet_trainer().test(model, EnvDataModule(Arm, test_episodes=1), ckpt_path="half.ckpt", verbose=False)
    played = rollout(Arm, policy, seed=model.episodes[0]["seed"])
    assert sum(played.rewards) == pytest.approx(model.episodes[0]["return"])
    assert 0 < np.abs(np.diff([SEEN["hand"], *played.actions], axis=0)).max() < 8.001
    with pytest.raises(ConfigError, match="Call act at every step"):
        policy.act_chunk(SEEN)


def test_acting_in_numpy_gives_the_actions_of_torch():
    fit(model := small("ppo"), Arm, 16, normalize_observations=True, **EVERYTHING)
    policy, rng = shaken(model.policy), np.random.default_rng(0)
    replayed, plain = Actor(policy, 3), Actor(policy, 3)
    for first in (True, False, False):
        seen = {
            f"observation.{key}": value + rng.normal(size=(3, len(value))).astype("f") for key, value in SEEN.items()
        }
        seen["first"] = np.full(3, first)
        with replayed, plain:
            actions = replayed.decide(seen, True, False)
            assert replayed._replays[True]
            np.testing.assert_allclose(actions, plain.decide_on_device(seen, True, False), atol=1e-5)


def test_diffusion_takes_offsets_in_one_way_at_a_time():
    collect(EnvDataModule(Arm), Steady(spaces(**ACTIONS)), "arm-v0", episodes=1)
    data = {"demonstrations": "arm-v0", "relative": ACTIONS}
    fit(model := small("diffusion"), Arm, 1, **data)
    assert model.policy.act(SEEN)[0] == pytest.approx(42, abs=1e-3), "every demonstrated offset was -8"
    with pytest.raises(ConfigError, match="would both make actions offsets"):
        fit(small("diffusion", action_origin="hand"), Arm, 1, **data)
    with pytest.raises(ConfigError, match="scales observations itself"):
        fit(small("diffusion"), Arm, 1, **data | EVERYTHING)


def test_the_exported_form_gives_targets():
    _, outputs = checked(small("ppo"), Arm, **EVERYTHING)
    assert outputs["action"].max() <= 8, "the blank observation is 0"


def test_offsets_go_to_onnx():
    fit(model := small("ppo"), Arm, 16, normalize_observations=True, **EVERYTHING)
    assert export_onnx(shaken(model.policy), "arm.onnx")["action"] == "float32[batch, 2]"


def test_a_targets_density_is_its_offsets():
    fit(model := small("ppo"), Arm, 0, relative=ACTIONS)
    seen = SEEN | {"hand": np.float32([30, 60])}
    peak = -np.log(2 * np.pi * 8**2)
    assert model.policy.log_prob_of(seen, model.policy.act(seen) + np.float32([8, 0])) == pytest.approx(peak - 0.5)


def test_a_controller_keeps_to_the_envs_actions():
    data = EnvDataModule(Arm, test_episodes=1, **EVERYTHING)
    (scores,) = quiet_trainer().test(Baseline(lambda seen: np.float32([20, 0])), data, verbose=False)
    assert scores["test/return"] == pytest.approx(1)


def test_an_estimate_reads_logs_as_a_policys_offsets_and_as_a_controllers_targets():
    collect(EnvDataModule(Arm), "random", "anywhere-v0", episodes=20)
    brief = {"gamma": 0.0, "updates": 200, "batch_size": 32, "hidden_sizes": [16], "lr": 0.02, "track": False}
    data = EnvDataModule(Arm, demonstrations="anywhere-v0", **EVERYTHING)
    assert estimate(lambda seen: np.float32([20, 50]), data, **brief).value == pytest.approx(0.2, abs=0.07)
    fit(model := small("ppo"), Arm, 0, **EVERYTHING)
    collect(EnvDataModule(Arm), model.policy, "near-v0", episodes=20, noise=1)
    assert estimate(model, "near-v0", **brief).value == pytest.approx(model.policy.act(SEEN)[0] / 100, abs=0.03)


def test_a_student_needs_its_teachers_offsets():
    fit(small("ppo"), Arm, 16, relative=ACTIONS).save_checkpoint("teacher.ckpt")
    student = partial(small, "distillation", teacher="teacher.ckpt")
    fit(student(), Arm, 8, relative=ACTIONS | {"observations": ["goals"]})
    with pytest.raises(ConfigError, match=r"Give both the same relative\.origin"):
        fit(student(), Arm, 8)


@pytest.mark.parametrize(
    ("relative", "message"),
    [
        ({"action_limit": 8}, "relative.origin is missing"),
        ({"origin": "hand"}, "alone does nothing"),
        ({"origin": "hand", "limit": 8}, "must be one of origin, action_limit"),
        (ACTIONS | {"origin": "hands"}, "Did you mean 'hand'"),
        (ACTIONS | {"origin": "goals"}, "one value for each of 2"),
        (ACTIONS | {"action_limit": 0}, "above 0"),
        (ACTIONS | {"action_limit": [1, 2, 3]}, "3 limits for 2"),
        (ACTIONS | {"action_limit": [None, None]}, "only null"),
        (ACTIONS | {"observations": ["hand"]}, "Leave hand out"),
        ({"origin": "goals", "observations": ["hand"]}, "points of 4 values"),
        ({"frame_differences": True}, "frame_stack of 2"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(relative, message):
    with pytest.raises(ConfigError, match=message):
        EnvDataModule(Arm, relative=relative).prepared(spaces(), masked=False)


def normalized_arm():
    flat = gym.wrappers.NormalizeObservation(gym.wrappers.FlattenObservation(Arm()))
    return gym.wrappers.TransformObservation(
        flat, lambda seen: {"hand": seen[-2:]}, gym.spaces.Dict(hand=Arm.observation_space["hand"])
    )


def test_so_are_choices_teams_and_an_actor_that_cannot_see_the_origin():
    with pytest.raises(ConfigError, match="for a Box of floats"):
        Spaces.of(Arm.observation_space, gym.spaces.MultiDiscrete([3, 3])).relative_to(Relative(**ACTIONS))
    with pytest.raises(ConfigError, match="for one agent"):
        fit(small("qmix"), "tests.probes:small_hunt", 0, relative=ACTIONS)
    with pytest.raises(ConfigError, match="The actor must see hand"):
        fit(small("ppo", actor_observations=["goals"]), Arm, 0, relative=ACTIONS)
    with pytest.raises(ConfigError, match="NormalizeObservation wrapper changes"):
        fit(small("ppo"), normalized_arm, 0, relative=ACTIONS)


def test_the_command_line_checks_its_keys_and_reopens_its_checkpoints(cli, refused):
    flags = "--model PPO --data.env Pendulum-v1 --data.total_steps 0 --data.frame_stack 2 --trainer.logger false"
    assert "Did you mean 'frame_differences'" in refused(f"fit {flags} --data.relative.frame true")
    assert cli(f"fit {flags} --data.relative.frame_differences true --run_dir run")[0] == 0
    assert cli("test --ckpt_path run/best.ckpt --data.test_episodes 1 --trainer.logger false")[0] == 0
    assert load_policy("run/best.ckpt").spaces.relative == Relative(frame_differences=True)
