"""Their hyperparameters, from a saved model or from the zoo, as our config."""

import math
import re
from typing import Any

import rl_lightning
from rl_lightning.naming import parameters
from rl_lightning.networks.layers import ACTIVATIONS
from rl_lightning.networks.sde import MAX_SDE_PERIOD
from rl_lightning.policies.model_free import OU_DT, OU_THETA
from rl_lightning.sb3.archive import OFF_POLICY, Archive, class_in
from rl_lightning.sb3_names import RENAMED
from rl_lightning.yaml_text import read_scalar

# A saved model's fields that are settings, beside the renamed ones. The rest are its state.
_SAVED = (
    *("gamma", "batch_size", "n_steps", "gae_lambda", "max_grad_norm", "clip_range", "clip_range_vf", "target_kl"),
    *("tau", "buffer_size", "gradient_steps", "target_entropy", "action_noise", "seed", "policy_kwargs"),
    *("use_sde", "sde_sample_freq", "use_sde_at_warmup", "target_noise_clip"),
)
# Values that need no counterpart, since they say what we do anyway or change no result.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "policy": ("MlpPolicy", "CnnPolicy", "MultiInputPolicy"),
    "use_sde": (False,),
    "use_sde_at_warmup": (False,),
    "full_std": (True,),
    "use_expln": (False,),
    "squash_output": (False,),
    "clip_mean": (2,),
    "copy_info_dict": (False, True),
    "handle_timeout_termination": (True,),
    "target_update_interval": (1,),
    "share_features_extractor": (False,),
    "optimize_memory_usage": (False, True),
    "normalize_images": (True,),
    "use_rms_prop": (True,),
    "alpha": (0.99,),
    "eps": (1e-5,),
    "rms_prop_eps": (1e-5,),
    "clip_obs": (10,),
    "clip_reward": (10,),
}
# Its defaults that are not those of our DQN.
_QRDQN = {"learning_rate": 5e-5, "exploration_fraction": 0.005, "exploration_final_eps": 0.01, "n_quantiles": 200}
_NOISE_TYPES = {"normal": "gaussian", "ornstein-uhlenbeck": "ou"}
_SCHEDULES = {
    "constant": r"ConstantSchedule\(val=(\S+?)\)+",
    "linear": r"lin_(\S+)|SimpleLinearSchedule\(initial_value=(\S+?)\)+"
    r"|LinearSchedule\(start=(\S+), end=0\.?0?, end_fraction=1\.?0?\)+",
}
_THEIR_PACKAGES = ("stable_baselines3", "sb3_contrib", "rl_zoo3", "rl_zoo", "utils", "gym")
# It stands for a value that only a pickle holds.
_CODE = "given as code"


def saved_settings(archive: Archive) -> dict[str, Any]:
    """A saved model's settings, as the zoo would list them, less what its weights say."""
    fields = archive.fields
    settings = {name: fields[name] for name in (*RENAMED, *_SAVED) if name in fields}
    for name in ("learning_rate", "clip_range", "clip_range_vf"):
        if isinstance(settings.get(name), dict):
            settings[name] = _saved_schedule(archive, "lr_schedule" if name == "learning_rate" else name)
    if isinstance(settings.get("action_noise"), dict):
        settings |= _saved_noise(settings.pop("action_noise"))
    if isinstance(settings.get("target_entropy"), dict):
        # Only the automatic one is a NumPy number, and so a pickle.
        settings["target_entropy"] = "auto"
    if "n_quantiles" in fields["policy_kwargs"]:
        settings.pop("n_quantiles", None)
    if "train_freq" in fields:
        # A named tuple has no plain fields.
        words = archive.literals("train_freq")
        settings["train_freq"] = [each for each in words if isinstance(each, int) or each in ("step", "episode")]
    if ".her." in str((fields.get("replay_buffer_class") or {}).get("__module__")):
        settings["replay_buffer_class"] = "HerReplayBuffer"
        settings |= {name: value for name, value in fields["replay_buffer_kwargs"].items() if name[0] != ":"}
    if archive.algorithm == "A2C" and "optimizer_class" not in fields["policy_kwargs"]:
        settings["use_rms_prop"] = False
    weighed = ("net_arch", "features_extractor", "log_std_init", "normalize_images", "use_sde", ":")
    settings["policy_kwargs"] = {k: v for k, v in fields["policy_kwargs"].items() if not k.startswith(weighed)}
    return settings | ({"n_timesteps": fields["_total_timesteps"]} if fields.get("_total_timesteps") else {})


def _saved_schedule(archive: Archive, name: str) -> float | str:
    """Its one value, or its `repr` if that says what it is."""
    words = archive.literals(name)
    numbers = [each for each in words if isinstance(each, float)]
    # Older versions wrap a constant in a closure.
    if "constant_fn.<locals>.func" in words and len(numbers) == 1:
        return numbers[0]
    text = str(archive.fields[name].get("value_schedule", "<"))
    return _CODE if text.startswith("<") else text


def _saved_noise(field: dict[str, Any]) -> dict[str, Any]:
    """As the zoo would list it, if it has no mean and one σ. With several envs, only its `repr` is plain."""
    text = (
        field.get("_base_noise") or f"{class_in(field[':type:'])}(mu={field.get('_mu')}, sigma={field.get('_sigma')})"
    )
    match = re.search(r"(Normal|OrnsteinUhlenbeck)ActionNoise\(mu=[][0.\s]+, sigma=\[?([-+\d.e\s]+)\]?\)", text)
    is_usual = (field.get("_theta", OU_THETA), field.get("_dt", OU_DT)) == (OU_THETA, OU_DT)
    if not match or not is_usual or len(sigmas := set(map(float, match[2].split()))) != 1:
        return {"action_noise": text}
    return {"noise_type": "normal" if match[1] == "Normal" else "ornstein-uhlenbeck", "noise_std": sigmas.pop()}


def our_activation(name: Any) -> str | None:
    """For a stock class with no weights, however it is spelled."""
    match = re.fullmatch(r"(?:(?:th\.|torch\.)?nn\.(?:modules\.activation\.)?)(\w+)", str(class_in(name)))
    known = {kind.__name__: short for short, kind in ACTIVATIONS.items() if short != "prelu"}
    return known.get(match[1]) if match else None


class Translation:
    """Each step takes the settings that it understands, and the rest are named in `notes`.

    Attributes:
        model, data: The arguments of our algorithm and of `EnvDataModule`.
    """

    def __init__(self, algorithm: str, settings: dict[str, Any], notes: list[str]) -> None:
        self.name, self._left, self._notes = re.sub("^(Maskable|QR)", "", algorithm), dict(settings), notes
        self.algorithm = getattr(rl_lightning, self.name)
        self.model: dict[str, Any] = {}
        # Their settings were tuned, and their weights learned, in the env's own units.
        self.data: dict[str, Any] = {"normalize_observations": False, "normalize_rewards": False}
        self.seed = self._left.pop("seed", None) or 0
        for name in ("policy_kwargs", "features_extractor_kwargs", "optimizer_kwargs", "normalize"):
            self._unfold(name)
        if algorithm == "QRDQN":
            self._quantiles()
        self._schedule("learning_rate", "lr")
        if self.name == "PPO":
            self._schedule("clip_range", "clip_range")
        self._networks()
        self._optimizer()
        self._wrappers()
        self._state_dependent_noise()
        if self.name in ("TD3", "DDPG"):
            self._action_noise()
        if algorithm in OFF_POLICY:
            self._buffer()
            self._replay()
        elif "n_steps" in self._left:
            self.model["rollout_steps"] = self._left.pop("n_steps")
        self._rename_the_rest()

    def _unfold(self, name: str) -> None:
        """Bring a nested group of settings to the top, where a name that is taken keeps its group's."""
        left = self._left
        if name == "normalize" and left.get(name) in (True, False):
            left[name] = dict.fromkeys(("norm_obs", "norm_reward"), left[name])
        is_users = name == "features_extractor_kwargs" and "features_extractor_class" in left
        if isinstance(left.get(name), dict) and not is_users:
            inner = ({"norm_obs": True, "norm_reward": True} if name == "normalize" else {}) | left.pop(name)
            left |= {f"{name}.{key}" if key in (*left, "gamma") else key: value for key, value in inner.items()}

    def _quantiles(self) -> None:
        left = self._left = _QRDQN | self._left
        self.model["max_grad_norm"] = left.pop("max_grad_norm", None)
        if left.get("eps") == 0.01 / left.get("batch_size", 32):
            del left["eps"]

    def _schedule(self, theirs: str, ours: str) -> None:
        for shape, pattern in _SCHEDULES.items():
            if match := re.fullmatch(pattern, str(self._left.get(theirs))):
                self._left[theirs] = read_scalar(next(filter(None, match.groups())))
                self.model[f"{ours}_schedule"] = shape
        if self._left.get(theirs) == _CODE:
            del self._left[theirs]
            default = parameters(self.algorithm)[ours].default
            self._notes.append(f"{theirs} is a function, so {ours} is {default}. Set --model.{ours} to learn on.")

    def _networks(self) -> None:
        left, model = self._left, self.model
        if left.get("policy") == "MlpPolicy":
            model["encoder"] = "mlp"
        if self.name in ("PPO", "A2C") and left.get("share_features_extractor"):
            # Ours would share the MLP too.
            del left["share_features_extractor"]
        if activation := our_activation(left.get("activation_fn")):
            model["activation"] = activation
            del left["activation_fn"]
        widths: Any = None
        match left.get("net_arch"):
            case dict(sides) | [dict(sides)]:
                widths = sides.get("pi", []), sides.get("vf", sides.get("qf", []))
            case list(sizes) if all(isinstance(size, int) for size in sizes):
                widths = sizes, list(sizes)
        if widths:
            del left["net_arch"]
            model["hidden_sizes"] = widths[0]
            model |= {} if self.name == "DQN" else {"critic_hidden_sizes": widths[1]}
        is_on_policy = self.name in ("PPO", "A2C")
        if (is_on_policy or left.get("use_sde")) and isinstance(left.get("log_std_init"), int | float):
            model["initial_std"] = math.exp(left.pop("log_std_init"))
            if is_on_policy and not left.get("squash_output"):
                self._notes.append(
                    "initial_std is in half-ranges of the action. Divide it by that, unless they span ±1."
                )

    def _state_dependent_noise(self) -> None:
        """They redraw it as each round starts, too."""
        left = self._left
        period = left.pop("sde_sample_freq", -1)
        if not left.get("use_sde") or "sde_period" not in parameters(self.algorithm):
            return
        del left["use_sde"]
        usual = {"PPO": 2048, "A2C": 5}.get(self.name)
        match left.get("n_steps", usual) if usual else left.get("train_freq", 1):
            case int(steps) | [int(steps), "step"]:
                pass
            case _:
                steps = MAX_SDE_PERIOD
        self.model["sde_period"] = min(period, steps) if period > 0 else steps
        if usual and left.pop("squash_output", False):
            self.model["bound_mean"] = True
            self._notes.append("squash_output became bound_mean, which passes the mean through tanh but not the noise.")

    def _action_noise(self) -> None:
        left = self._left
        if left.get("noise_type") in _NOISE_TYPES:
            self.model["noise_type"] = _NOISE_TYPES[left.pop("noise_type")]
        else:
            self._notes.append(
                "If it learns on, it explores with Gaussian noise. Set --model.noise_std to change that."
            )
        if left.get("target_noise_clip") == 0:
            left["target_policy_noise"] = 0.0
            del left["target_noise_clip"]

    def _optimizer(self) -> None:
        left, usual = self._left, "RMSprop" if self.name == "A2C" else "Adam"
        given = str(class_in(left.get("optimizer_class", usual))).rpartition(".")[2]
        if given == f"{usual}W":
            left.setdefault("weight_decay", 0.01)
        elif given == "Adam" and left.get("weight_decay"):
            self._notes.append("weight_decay shrinks the weights as AdamW's does, and is not added to the gradient.")
        if given in (usual, f"{usual}W"):
            left.pop("optimizer_class", None)

    def _wrappers(self) -> None:
        listed = self._left.pop("env_wrapper", None) or []
        for wrapper in listed if isinstance(listed, list) else [listed]:
            path, arguments = next(iter(wrapper.items())) if isinstance(wrapper, dict) else (wrapper, None)
            if str(path).endswith(".AtariWrapper") and not arguments:
                self.data |= {"atari": True, "frame_stack": 1}
                self._notes.append("With atari, losing a life does not end an episode, as it does under AtariWrapper.")
            elif str(path).partition(".")[0] in _THEIR_PACKAGES:
                self._notes.append(f"No counterpart: env_wrapper {wrapper}")
            else:
                self.data.setdefault("wrappers", []).append({"class_path": path, "init_args": arguments or {}})

    def _buffer(self) -> None:
        self._unfold("replay_buffer_kwargs")
        left, kind = self._left, "ReplayBuffer"
        arguments = {"capacity": left.pop("buffer_size")} if "buffer_size" in left else {}
        if str(left.get("replay_buffer_class")).endswith("HerReplayBuffer"):
            del left["replay_buffer_class"]
            kind, strategy = "HindsightReplayBuffer", str(left.pop("goal_selection_strategy", "future"))
            arguments |= {"num_goals": left.pop("n_sampled_goal", 4), "strategy": strategy.rpartition(".")[2].lower()}
        if arguments:
            self.data["buffer"] = {"class_path": f"rl_lightning.{kind}", "init_args": arguments}

    def _replay(self) -> None:
        left, model = self._left, self.model
        if "n_steps" in left:
            model["n_step"] = left.pop("n_steps")
        match left.get("train_freq", 4 if self.name == "DQN" else 1):
            case int(steps) | [int(steps), "step"] if steps > 0:
                left.pop("train_freq", None)
                model["round_steps"], updates = steps * left.get("n_envs", 1), left.pop("gradient_steps", 1)
                model["replay_ratio"] = 1.0 if updates < 0 else updates / model["round_steps"]
            case _ if left.get("gradient_steps") == -1:
                model["replay_ratio"] = -float(left.pop("gradient_steps"))
        if self.name == "DQN":
            left.setdefault("target_update_interval", 10_000)
        if match := re.fullmatch(r"auto(?:_(.+))?", str(left.get("ent_coef"))):
            del left["ent_coef"]
            model |= {"initial_entropy_coef": read_scalar(match[1])} if match[1] else {}
        if "ent_coef" in left or left.get("target_entropy") == "auto":
            left.pop("target_entropy", None)

    def _rename_the_rest(self) -> None:
        known = parameters(self.algorithm)
        for name, value in self._left.items():
            section, _, ours = RENAMED.get(name, f"{'data' if name == 'frame_stack' else 'model'}.{name}").partition(
                "."
            )
            if isinstance(value, int | float) and (section == "data" or ours in known):
                (self.data if section == "data" else self.model)[ours] = value
            elif name == "env_kwargs" and isinstance(value, dict):
                self.data[name] = value
            elif name == "clip_range_vf" and isinstance(value, float):
                self._notes.append(f"No counterpart: clip_range_vf {value}, though value_clip_range comes close")
            elif value is not None and value not in _NEUTRAL.get(name, ()):
                self._notes.append(f"No counterpart: {name} {' '.join(str(class_in(value)).split()):.200}")
