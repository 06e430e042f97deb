import os
import shlex
from pathlib import Path

import minari
import numpy as np
import pytest
import zarr
from gymnasium.utils.env_checker import check_env

from rl_lightning import make_policy, rollout
from rl_lightning.cli import main
from rl_lightning.envs.tasks.pusht import PushT
from rl_lightning.envs.tasks.simxarm import XarmLift
from rl_lightning.runtime.checkpoint import read_checkpoint
from tests.data.demonstrations.writing import write_zarr
from tests.support import SMALL, same_weights

HUMAN = Path(os.environ.get("RL_LIGHTNING_PUSHT", "no such folder")) / "pusht_cchi_v7_replay.zarr"


@pytest.fixture
def opengl():
    try:
        XarmLift("pixels").reset()
    except Exception:
        pytest.skip("needs OpenGL")


def pushing(steps):
    """An episode that heads for the T, as the authors would have stored it, and what the env gave."""
    env, states, actions, observations, rewards = PushT(), [], [], [], []
    observation, _ = env.reset(options={"reset_to_state": [150, 380, 250, 250, 0.5]})
    for _ in range(steps):
        states.append([*env.agent.position, *env.block.position, env.block.angle % (2 * np.pi)])
        # Their targets lie near the disc.
        offset = np.clip(env.block.local_to_world((10, 40)) - env.agent.position, -60, 60)
        actions.append(np.float32(observation["agent_pos"] + offset).clip(0, 512))
        observations.append(observation)
        observation, reward, *_ = env.step(actions[-1])
        rewards.append(reward)
    return np.float32(states), np.array(actions), observations, rewards


@pytest.mark.parametrize("env", [PushT, XarmLift])
@pytest.mark.filterwarnings("ignore")
def test_the_tasks_follow_gymnasiums_rules(env):
    check_env(env(), skip_render_check=True)


def test_pushts_keypoints_and_rewards_follow_from_its_states():
    states, _, observations, rewards = pushing(10)
    derived = PushT.derive_columns({"state": states}, {"reward"})
    for key in ("environment_state", "agent_pos"):
        assert derived[key] == pytest.approx(np.array([each[key] for each in observations]), abs=1e-3)
    assert max(rewards) > 0.1
    assert derived["reward"][:-1] == pytest.approx(rewards[:-1], abs=1e-4)


@pytest.mark.parametrize("stops", [True, False])
def test_pushts_score_is_its_best_reward(stops):
    env = PushT(max_steps=2, **{"stop_on_success": True} if stops else {})
    env.reset(seed=0, options={"reset_to_state": [50, 50, 100, 100, 0]})
    env.block.angle = np.pi / 4
    env.block.position = 256, 256
    assert env.step(np.float32([50, 50]))[1:4] == (1, stops, False)
    env.block.position = 400, 100
    _, reward, _, truncated, info = env.step(np.float32([50, 50]))
    assert (reward, truncated, info["score"]) == (0, True, 1)


@pytest.mark.skipif(not HUMAN.exists(), reason="RL_LIGHTNING_PUSHT does not name the human demonstrations' folder")
def test_the_human_demonstrations_replay_to_their_derived_keypoints_and_rewards():
    recording = zarr.open_group(HUMAN, mode="r")
    steps = recording["meta/episode_ends"][0]
    states, actions = recording["data/state"][:steps], recording["data/action"][:steps]
    derived, env = PushT.derive_columns({"state": states}, {"reward"}), PushT()
    env.reset(seed=0)
    env.agent.position, env.block.angle, env.block.position = tuple(states[0, :2]), states[0, 4], tuple(states[0, 2:4])
    replayed = [env.step(action) for action in actions[:-1]]
    assert replayed[-1][0]["environment_state"] == pytest.approx(derived["environment_state"][-1], abs=1)
    assert [step[1] for step in replayed] == pytest.approx(derived["reward"][:-1], abs=0.02)
    assert derived["reward"].max() > 0.86


def test_the_xarm_moves_as_far_as_the_original_and_knows_where_it_is():
    env = XarmLift()
    before, _ = env.reset(seed=0)
    assert 1.2 < env.robot_state[0] < 1.4
    env.step(np.float32([0, 0, 0, -1]))
    before, after = env.eef, env.step(np.float32([1, 0, 0, -1]))[0][:3]
    assert after[0] - before[0] == pytest.approx(0.094, abs=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_the_script_lifts_the_cube_by_15_cm(seed):
    env = XarmLift()
    env.reset(seed=seed)
    floor, steps = env.obj[2], [env.step(env.scripted_action()) for _ in range(25)]
    assert [step[3] for step in steps] == [False] * 24 + [True]
    assert steps[-1][4]["is_success"]
    assert 0.14 < env.obj[2] - floor < 0.25
    assert steps[-1][1] > 1.4


def test_two_xarms_each_show_their_own_scene(opengl):
    first, second = XarmLift("pixels"), XarmLift("pixels")
    frames = [env.reset(seed=seed)[0]["pixels"] for env, seed in [(first, 0), (second, 1), (first, 1), (second, 0)]]
    assert frames[0].shape == (84, 84, 3)
    assert frames[0].std() > 20
    assert np.array_equal(frames[0], frames[3])
    assert np.array_equal(frames[1], frames[2])
    assert not np.array_equal(frames[0], frames[1])
    assert first.render().shape == (680, 680, 3)


@pytest.mark.parametrize("name", ["tdmpc", "diffusion"])
@pytest.mark.parametrize("task", ["pusht", "simxarm"])
@pytest.mark.parametrize("obs_type", ["state", "pixels"])
def test_make_policy_acts_in_both_tasks(name, task, obs_type, request):
    if (task, obs_type) == ("simxarm", "pixels"):
        request.getfixturevalue("opengl")
    policy = make_policy(name, env=task, env_kwargs={"obs_type": obs_type}, hidden_sizes=[8], **SMALL[name][1])
    env = (PushT if task == "pusht" else XarmLift)(obs_type)
    assert [action in env.action_space for action in rollout(env, policy, 2).actions] == [True, True]


def run(line):
    main(shlex.split(line))


@pytest.mark.parametrize("name", ["tdmpc", "diffusion", "act"])
@pytest.mark.parametrize("task", ["pusht", "simxarm"])
def test_each_preset_fits_resumes_and_tests(name, task, capsys):
    preset = f"--config {name}/{task} --data.env_kwargs.max_steps 4 --data.num_eval_envs 1 --trainer.logger false"
    with pytest.raises(SystemExit):
        run(f"fit {preset}")
    assert ("pusht.zip" if task == "pusht" else "rl-lightning collect") in capsys.readouterr().err
    if task == "pusht":
        states, actions, *_ = pushing(20)
        write_zarr("shown", (20,), state=states, action=actions)
    else:
        run(f"collect {preset} --scripted --episodes 2 --output shown")
        assert minari.MinariDataset("shown/data").storage.metadata["algorithm_name"] == "scripted"
    short = "--data.total_steps 12 --model.batch_size 4 --model.compile false --data.val_episodes 1"
    fit = f"fit {preset} {short} --data.demonstrations shown" + " --data.offline_steps 4" * (name == "tdmpc")
    run(f"{fit} --run_dir whole")
    run(f"{fit} --run_dir cut --trainer.max_steps 8")
    run("fit --ckpt_path cut/last.ckpt --trainer.max_steps -1")
    assert same_weights(*(read_checkpoint(f"{folder}/last.ckpt")["state_dict"] for folder in ("whole", "cut")))
    run("test --ckpt_path cut/best.ckpt --data.test_episodes 2 --trainer.logger false")
    assert "test/success" in capsys.readouterr().out
    run("collect --ckpt_path cut/best.ckpt --episodes 1 --output played")
    assert minari.MinariDataset("played/data").total_steps == 4
