"""What the arguments of Stable-Baselines3 and its zoo are called here."""

from collections.abc import Iterable

from rl_lightning.errors import ConfigError, did_you_mean
from rl_lightning.naming import parameters

# The value means the same.
RENAMED = {
    "learning_rate": "model.lr",
    "n_epochs": "model.epochs",
    "ent_coef": "model.entropy_coef",
    "vf_coef": "model.value_coef",
    "normalize_advantage": "model.normalize_advantages",
    "learning_starts": "model.warmup_steps",
    "target_update_interval": "model.target_update_every",
    "exploration_initial_eps": "model.epsilon_start",
    "exploration_final_eps": "model.epsilon_end",
    "exploration_fraction": "model.epsilon_fraction",
    "activation_fn": "model.activation",
    "ortho_init": "model.orthogonal_init",
    "n_critics": "model.num_critics",
    "policy_delay": "model.actor_delay",
    "target_policy_noise": "model.target_noise_std",
    "n_quantiles": "model.num_quantiles",
    "top_quantiles_to_drop_per_net": "model.dropped_quantiles",
    "features_dim": "model.image_features",
    "cnn_output_dim": "model.image_features",
    "share_features_extractor": "model.share_encoder",
    "n_envs": "data.num_envs",
    "n_timesteps": "data.total_steps",
    "total_timesteps": "data.total_steps",
    "n_stack": "data.frame_stack",
    "norm_obs": "data.normalize_observations",
    "norm_reward": "data.normalize_rewards",
    "n_eval_episodes": "data.val_episodes",
}
_COUNTERPARTS = RENAMED | {
    "n_steps": "model.rollout_steps (or model.n_step for DQN and SAC)",
    "train_freq": "model.round_steps (which counts the steps of all envs)",
    "gradient_steps": "model.replay_ratio (which counts updates per step)",
    "buffer_size": "data.buffer.capacity",
    "replay_buffer_class": "data.buffer",
    "replay_buffer_kwargs": "data.buffer",
    "n_sampled_goal": "data.buffer.num_goals",
    "goal_selection_strategy": "data.buffer.strategy",
    "copy_info_dict": "data.buffer.info_keys (only for keys that a reward reads now and then)",
    "policy": "model.encoder (which follows from the observation space unless you set it)",
    "policy_kwargs": "the model's own arguments, such as model.hidden_sizes and model.activation",
    "net_arch": "model.hidden_sizes and model.critic_hidden_sizes",
    "features_extractor_class": "model.encoder",
    "features_extractor_kwargs": "model.encoder.init_args",
    "log_std_init": "model.initial_std (which is no logarithm)",
    "clip_range_vf": "model.value_clip_range (which keeps the larger of the clipped and the plain error)",
    "use_sde": "model.sde_period (in SAC, TQC, PPO and A2C)",
    "sde_sample_freq": "model.sde_period",
    "action_noise": "model.noise_type and model.noise_std (in TD3 and DDPG)",
    "optimizer_class": "the method configure_optimizers",
    "optimizer_kwargs": "model.weight_decay or the method configure_optimizers",
    "lstm_hidden_size": "model.recurrent_size and model.recurrent",
    "env_id": "data.env",
    "env_wrapper": "data.wrappers",
    "wrapper_class": "data.wrappers",
    "vec_env_cls": "data.num_env_workers",
    "normalize": "data.normalize_observations and data.normalize_rewards",
    "eval_freq": "data.val_every (which counts the steps of all envs)",
    "save_freq": "checkpoint_every (which counts the steps of all envs)",
    "tensorboard_log": "trainer.logger",
}
_ABSENT = ("use_sde_at_warmup", "optimize_memory_usage")


def sb3_hint(name: str) -> str:
    """A sentence that gives our name for one of theirs, or "" if it is not theirs."""
    if name in _ABSENT:
        return f" Stable-Baselines3's {name} has no counterpart here. Leave it out."
    return f" For Stable-Baselines3's {name}, use {_COUNTERPARTS[name]}." if name in _COUNTERPARTS else ""


def refuse_arguments(cls: type, unknown: Iterable[str]) -> None:
    """Refuse the first of the keywords that `cls` does not take, with the one that was likely meant."""
    for name in unknown:
        hint = sb3_hint(name) or did_you_mean(name, parameters(cls))
        raise ConfigError(f"{cls.__name__} takes no argument {name!r}.{hint}")
