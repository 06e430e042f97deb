"""Which of a run's settings say what was tried, and which only say where or with what seed."""

from collections.abc import Mapping

_INCIDENTAL = {
    "model.compile",
    *("data.seed", "data.num_env_workers", "data.num_workers", "data.env_timeout", "data.demo_cache_gb"),
    *("data.replay_on_resume", "data.num_eval_envs", "data.test_episodes"),
    *("data.buffer.seed", "data.buffer.directory", "data.buffer.device"),
}
_TASK = ("data.env", "data.env_kwargs", "data.eval_env", "data.eval_env_kwargs")


def essentials(parameters: Mapping[str, str]) -> dict[str, str]:
    """Dotted parameters under the names of their flags, less seeds, folders, devices and unset ones."""
    kept = {}
    for key, value in parameters.items():
        key = key.replace(".init_args", "").removesuffix(".class_path")
        counts = key.partition(".")[0] in ("model", "data") or key in ("trainer.precision", "trainer.callbacks")
        if counts and key not in _INCIDENTAL and value not in ("None", "{}"):
            # The same recordings lie in another folder on another machine.
            is_path = key in ("data.demonstrations", "model.pretrained")
            kept[key] = value.rstrip("/").rpartition("/")[2] if is_path else value.removeprefix("rl_lightning.")
    return kept


def names_the_task(key: str) -> bool:
    return ".".join(key.split(".")[:2]) in _TASK
