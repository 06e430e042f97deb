"""Which of a run's settings say what was tried, and which only say where or with what seed."""

import re
from collections.abc import Mapping

from rl_lightning.describing import digest
from rl_lightning.masking import masked, without_secrets
from rl_lightning.runtime.tracking.records import clean_name

Settings = dict[str, str]

PATHS = ("data.demonstrations", "model.pretrained", "model.text_encoder", "model.teacher")
CALLBACK_OBJECTS = "trainer.callback_objects"
_COUNTED = ("monitor", "monitor_mode", "trainer.precision", "trainer.callbacks", CALLBACK_OBJECTS)
_INCIDENTAL = {
    "model.compile",
    *("data.seed", "data.num_env_workers", "data.num_workers", "data.env_timeout", "data.demo_cache_gb"),
    *("data.replay_on_resume", "data.num_eval_envs", "data.test_episodes"),
    *("data.buffer.seed", "data.buffer.directory", "data.buffer.device"),
}
_LONGEST = 300
_ENV = re.compile(r"data\.env(_kwargs|_wrappers|_code)?(\.|$)")
_PLAYERS = ("data.game.opponents", "data.game.frozen")
_EVALUATED = re.compile(
    r"data\.(wrappers|eval_deterministic|eval_max_steps|atari|action_repeat|team_reward|native_vector|info_metrics)\b"
    r"|data\.game\.(opponents|frozen|sides)"
    r"|trainer\.precision|model$"
    r"|model\.(?!lr|encoder|.*(_lr|_coef|_schedule|warmup.*|batch_size|epochs|_norm|rollout_steps|replay_ratio|round_steps)$)"
)
_HELD_OUT = re.compile(r"data\.(demonstrations|demo_(episodes|columns|val_fraction|test_fraction))")
# What 0.1.0 wrote for a setting that was not given.
_RELEASED_DEFAULTS = {
    "data.eval_max_steps": "30000",
    "data.eval_deterministic": "True",
    "data.team_reward": "sum",
    "data.demo_test_fraction": "0.0",
    "data.buffer.capacity": "10000",
    "data.buffer.storage_unit": "timesteps",
}
# Likewise by algorithm, with how it behaved for the arguments that it lacked.
_ON_POLICY = {"hidden_sizes": "[64, 64]", "orthogonal_init": "True", "entropy_coef_schedule": "constant"}
_ON_POLICY |= {"random_first_lengths": "False"}
_RELEASED_MODELS = {
    "A2C": _ON_POLICY,
    "PPO": _ON_POLICY
    | {"clip_gradients_apart": "False", "entropy_coef": "0.0", "lr_schedule": "constant"}
    | {"reference_coef": "0.0", "reference_every": "50"},
    "DQN": {"hidden_sizes": "[64, 64]", "orthogonal_init": "False", "tau": "1.0", "target_update_every": "10000"},
    "DiffusionPolicy": {"objective": "diffusion", "eval_delay": "0"},
    "TDMPC": {"eval_delay": "0", "max_std": "2.0", "detach_actor": "True"},
    "TDMPC2": {"eval_delay": "0", "max_std": "2.0"},
    "SAC": {"orthogonal_init": "False", "actor_delay": "1", "target_entropy_scale": "0.89"},
}


def essentials(parameters: Mapping[str, str]) -> Settings:
    """Dotted parameters under the names of their flags, less seeds, secrets, folders, devices and unset ones."""
    kept = {}
    for key, value in parameters.items():
        key = key.replace(".init_args", "").removesuffix(".class_path")
        counts = key.partition(".")[0] in ("model", "data") or key in _COUNTED
        if counts and key not in _INCIDENTAL and value not in ("None", "{}"):
            value = without_secrets(masked(value, key)).removeprefix("rl_lightning.")
            # The same recordings lie in another folder on another machine. A hub's id is no path.
            value = last_part(value) if key in PATHS and re.match(r"[/\\.~]|\w:[/\\](?!/)", value) else value
            kept[key] = value if len(value) <= _LONGEST else f"{value[: _LONGEST - 12]}... {digest(value)}"
    return kept


def last_part(path: str) -> str:
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1]


def as_released(settings: Settings) -> Settings:
    """What 0.1.0 would have recorded of them, to compare them with what it did."""
    defaults = {
        key: value for key, value in _RELEASED_DEFAULTS.items() if "buffer" not in key or "data.buffer" in settings
    }
    if "model" in settings:
        arguments = {"weight_decay": "0.0"} | _RELEASED_MODELS.get(settings["model"], {})
        defaults |= {f"model.{name}": value for name, value in arguments.items()}
    is_known = {
        key: key != CALLBACK_OBJECTS and key.removesuffix("_content") not in set(PATHS) - {key} for key in settings
    }
    return defaults | {clean_name(key): value for key, value in settings.items() if is_known[key]}


def names_the_task(key: str) -> bool:
    """Returns against other opponents compare no better than those in another env."""
    return bool(_ENV.match(key.replace("data.eval_", "data.", 1))) or key.startswith(_PLAYERS)


def evaluation_of(settings: Settings) -> Settings:
    """The env that a validation or a test plays, and all else that decides its score beside the weights."""
    own = {
        key.replace("eval_", "", 1): value
        for key, value in settings.items()
        if re.match(r"data\.eval_(env|wrappers)", key)
    }
    env = {} if "data.env" in own else {key: value for key, value in settings.items() if _ENV.match(key)}
    shared = {key: value for key, value in settings.items() if _EVALUATED.match(key)}
    held_out = {key: value for key, value in settings.items() if _HELD_OUT.match(key) and "data.env" not in settings}
    return shared | held_out | env | own


def differences(settings: Settings, others: Settings) -> Settings:
    """The values of `settings` wherever the two differ."""
    keys = sorted(key for key in settings.keys() | others.keys() if settings.get(key) != others.get(key))
    return {key: settings.get(key, "None") for key in keys}


def describe_settings(settings: Settings) -> str:
    return " ".join(f"{key.partition('.')[2] or key}={value}" for key, value in settings.items())
