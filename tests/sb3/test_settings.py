"""The zoo's files, and Stable-Baselines3's names in our errors."""

import re
from pathlib import Path

import pytest

from rl_lightning import DQN, PPO, SAC, TD3, TQC, ConfigError, EnvDataModule, convert, make_policy
from rl_lightning.naming import parameters
from rl_lightning.sb3_names import RENAMED

ZOO = """
atari:
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  policy: CnnPolicy
  n_timesteps: !!float 1e7
Acrobot-v1: &usual
  policy: 'MlpPolicy'
  n_envs: 4
  n_timesteps: !!float 2e5
  learning_rate: lin_1e-3
  gamma: 0.9
Pendulum-v1:
  <<: *usual
  n_steps: 32
  clip_range: lin_0.1
  ent_coef: 1e-2
  use_sde: True
  use_sde_at_warmup: True
  normalize: "{'norm_obs': True, 'norm_reward': False, 'gamma': 0.5}"
  callback: "open('evaluated', 'w')"
  env_wrapper:
    - gymnasium.wrappers.TimeLimit: {max_episode_steps: 9}
    - rl_zoo3.wrappers.HistoryWrapper
  policy_kwargs: "dict(ortho_init=False, activation_fn=nn.LeakyReLU,
                       net_arch=[dict(pi=[32], vf=[16, 8])], optimizer_class=open('evaluated', 'w'))"
MountainCarContinuous-v0:
  <<: *usual
  buffer_size: !!float 5e4
  train_freq: 8
  gradient_steps: 16
  ent_coef: auto_0.1
  policy_kwargs: "dict(net_arch=[40, 30], n_critics=3)"
FetchReach-v4:
  policy: MultiInputPolicy
  replay_buffer_class: HerReplayBuffer
  replay_buffer_kwargs: "dict(goal_selection_strategy='episode', n_sampled_goal=2, copy_info_dict=True)"
  use_sde: True
  sde_sample_freq: 8
  train_freq: 64
  top_quantiles_to_drop_per_net: 5
  policy_kwargs: "dict(log_std_init=0)"
Hopper-v5:
  policy: MlpPolicy
  noise_type: ornstein-uhlenbeck
  noise_std: 0.5
  train_freq: [1, episode]
  gradient_steps: -1
"""


@pytest.fixture
def translated(cli, resolved):
    def run(name, flags):
        Path(name).write_text(ZOO)
        code, out, error = cli(f"convert {name} --output ours.yaml {flags}")
        assert code == 0, error
        config = resolved("--config ours.yaml")
        return config["model"]["init_args"] | config["data"], re.findall(r"No counterpart: (\w+)", out)

    return run


def test_an_entry_becomes_a_config_and_nothing_is_evaluated(translated):
    found, lost = translated("ppo.yml", "--data.env Pendulum-v1")
    wanted = {"lr": 1e-3, "lr_schedule": "linear", "clip_range": 0.1, "clip_range_schedule": "linear", "gamma": 0.9}
    wanted |= {"rollout_steps": 32, "entropy_coef": 0.01, "orthogonal_init": False, "activation": "leaky_relu"}
    wanted |= {"hidden_sizes": [32], "critic_hidden_sizes": [16, 8], "env": "Pendulum-v1", "total_steps": 200_000}
    wanted |= {"sde_period": 32, "num_envs": 4, "normalize_observations": True, "normalize_rewards": False}
    wanted |= {"wrappers": [{"class_path": "gymnasium.wrappers.TimeLimit", "init_args": {"max_episode_steps": 9}}]}
    assert wanted.items() <= found.items()
    assert sorted(lost) == ["callback", "env_wrapper", "normalize", "optimizer_class", "use_sde_at_warmup"]
    assert "# No counterpart: use_sde_at_warmup True" in Path("ours.yaml").read_text()
    assert not Path("evaluated").exists()


def test_replay_settings_count_the_steps_of_all_envs(translated):
    found, lost = translated("mine.yml", "--data.env MountainCarContinuous-v0 --model sac")
    wanted = {"round_steps": 32, "replay_ratio": 0.5, "initial_entropy_coef": 0.1, "num_critics": 3}
    assert wanted.items() <= found.items()
    assert (found["buffer"]["init_args"]["capacity"], found["critic_hidden_sizes"], lost) == (50_000, [40, 30], [])


@pytest.mark.parametrize(
    ("name", "env", "wanted", "lost"),
    [
        ("tqc", "FetchReach-v4", {"sde_period": 8, "initial_std": 1, "dropped_quantiles": 5}, []),
        ("ddpg", "Hopper-v5", {"noise_type": "ou", "noise_std": 0.5, "replay_ratio": 1}, ["train_freq"]),
        ("qrdqn", "Acrobot-v1", {"num_quantiles": 200, "max_grad_norm": None, "lr": 1e-3, "epsilon_end": 0.01}, []),
    ],
)
def test_exploration_quantiles_and_hindsight_carry_over(name, env, wanted, lost, translated):
    found, named = translated(f"{name}.yml", f"--data.env {env}")
    assert ({key: found[key] for key in wanted}, named) == (wanted, lost)
    if name == "tqc":
        assert {"num_goals": 2, "strategy": "episode"}.items() <= found["buffer"]["init_args"].items()


def test_a_game_takes_the_atari_entry(translated):
    found, lost = translated("dqn.yml", "--data.env PongNoFrameskip-v4")
    assert (found["env"], found["atari"], found["frame_stack"], lost) == ("PongNoFrameskip-v4", True, 4, [])


@pytest.mark.parametrize(
    ("name", "text", "env", "words"),
    [
        ("ppo.yml", ZOO, None, "Choose one"),
        ("ppo.yml", ZOO, "Pendulum-v0", "Did you mean 'Pendulum-v1'"),
        ("trpo.yml", ZOO, "Pendulum-v1", "not of trpo"),
        ("ppo.yml", "model: PPO", None, "not a zoo file"),
        ("ppo.yml", "a: !!python/name:os.getcwd", None, "not plain YAML"),
        ("ppo.yml", "A-v0: {policy: MlpPolicy, gamma: 7}", None, "gamma"),
    ],
    ids=range(6),
)
def test_a_file_that_cannot_be_converted_gets_one_line(name, text, env, words):
    Path(name).write_text(text)
    with pytest.raises(ConfigError, match=words) as error:
        convert(name, "ours.yaml", env)
    assert "\n" not in str(error.value)
    assert not Path("ours.yaml").exists()


def test_every_counterpart_exists():
    known = {f"model.{name}" for each in (PPO, DQN, TD3, TQC) for name in parameters(each)}
    assert set(RENAMED.values()) <= known | {f"data.{name}" for name in parameters(EnvDataModule)}


@pytest.mark.parametrize(
    ("flags", "ours"),
    [
        ("--model.learning_starts 1", "model.warmup_steps"),
        ("--model.policy_kwargs.net_arch [8]", "model.hidden_sizes"),
        ("--data.buffer.buffer_size 8", "data.buffer.capacity"),
        ("--n_envs 8", "data.num_envs"),
        ("--config theirs.yaml", "model.replay_ratio"),
        ("--model.use_sde true", "model.sde_period"),
        ("--model.optimize_memory_usage true", "no counterpart"),
    ],
)
def test_their_name_in_a_flag_or_a_file_gets_ours(flags, ours, refused):
    Path("theirs.yaml").write_text("model: {gradient_steps: 1}")
    assert ours in refused(f"fit --model DQN --data.env CartPole-v1 {flags} --print_config")


def test_their_name_in_python_gets_ours():
    for call, ours in [
        (lambda: PPO(learning_rate=1e-3), "PPO takes no .* model.lr"),
        (lambda: SAC(buffer_size=8), "data.buffer.capacity"),
        (lambda: EnvDataModule("CartPole-v1", n_envs=8), "data.num_envs"),
        (lambda: make_policy("ppo", "CartPole-v1", net_arch=[8]), "model.hidden_sizes"),
        (lambda: DQN(gama=0.9), "Did you mean 'gamma'"),
    ]:
        with pytest.raises(ConfigError, match=ours):
            call()
