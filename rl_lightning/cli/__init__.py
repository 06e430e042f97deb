"""The `rl-lightning` command. What needs no torch is answered here, before that import."""

import atexit
import gc
import logging
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module

from rl_lightning import __version__
from rl_lightning.cli.presets import describe_presets
from rl_lightning.errors import ConfigError, EnvError, RLLightningError, did_you_mean
from rl_lightning.memory import paused_collector
from rl_lightning.room import naming_shortage
from rl_lightning.runtime.startup import import_lightning

COMMANDS = {
    "check": "See how an env or a dataset will be read, and which algorithms fit.",
    "fit": "Train an algorithm, resume a run, or fine-tune a checkpoint.",
    "validate": "Play the validation episodes with a checkpoint's policy.",
    "test": "Play the test episodes with a checkpoint's policy, a baseline, or several --rivals.",
    "estimate": "Estimate a policy's return from logs that did not train it, with no env.",
    "sweep": "Train a config over seeds, a grid or an Optuna search.",
    "report": "Compare MLflow runs: learning curves, and interquartile means with intervals.",
    "export": "Write a checkpoint's policy as ONNX, or log it as an MLflow model.",
    "collect": "Record a policy's episodes as a Minari dataset.",
    "convert": "Turn a Stable-Baselines3 model into a checkpoint, or its zoo's settings into a config.",
    "sync": "Send to MLflow what runs could not send while it was down.",
    "presets": "List the tuned configs that --config takes by name.",
}

_BANNER_LOGGERS = ("fabric.utilities.rank_zero", "pytorch.utilities.rank_zero", "pytorch.accelerators.cuda")
_BANNERS = (
    *("GPU available", "TPU available", "LOCAL_RANK", "💡 Tip", "You are using a CUDA device"),
    *("Restoring states from", "Restored all states from", "Loaded model weights from"),
)
_COMMAND_LINES = "\n".join(f"  {command:10}{summary}" for command, summary in COMMANDS.items())
_HELP = f"""\
usage: rl-lightning COMMAND [--config PRESET_OR_FILE] [--KEY VALUE ...]

{_COMMAND_LINES}

  rl-lightning fit --config ppo/cartpole
  rl-lightning fit --model PPO --data.env CartPole-v1 --data.total_steps 1e5
  rl-lightning test --ckpt_path RUN/best.ckpt

`rl-lightning COMMAND --help` lists a command's flags, and `rl-lightning --version` prints the version."""


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command line, `sys.argv[1:]` by default. A failure that the user can mend ends in SystemExit."""
    with running_command():
        _run(*(sys.argv[1:] if argv is None else argv))


@contextmanager
def running_command() -> Iterator[None]:
    """Report errors briefly, and hide the lines that Lightning prints on every run, so that the rest get read."""

    def is_news(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith(_BANNERS)

    loggers = [logging.getLogger(f"lightning.{name}") for name in _BANNER_LOGGERS]
    for logger in loggers:
        logger.addFilter(is_news)
    # As under `python -m`, but last, so that a stray `random.py` shadows nothing.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        with naming_shortage("The run", lambda: "Lower batch_size, rollout_steps, num_envs or the networks' sizes."):
            yield
    except RLLightningError as error:
        if isinstance(error, EnvError) and error.__cause__:
            traceback.print_exception(error.__cause__)
        # Such as where a worker was when it hung.
        for note in getattr(error, "__notes__", ()):
            print(note, file=sys.stderr)
        if not error.is_shared or _is_first_rank():
            print(error, file=sys.stderr)
        raise SystemExit(2 if isinstance(error, ConfigError) else 1) from None
    finally:
        for logger in loggers:
            logger.removeFilter(is_news)


def _greet(command: str, argv: Sequence[str]) -> None:
    """The imports take seconds. A config or help that is printed must stand alone."""
    only_prints = any(word == "-h" or word.endswith("help") or word.startswith("--print_config") for word in argv)
    if _is_first_rank() and not only_prints and "lightning" not in sys.modules:
        with suppress(OSError):
            print(f"rl-lightning {__version__}: starting {command}", flush=True)


def _is_first_rank() -> bool:
    return os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0")) == "0"


def _import_quickly() -> None:
    """Hide what is imported from the garbage collector. That saves a third of a start, and most of an exit."""
    if "lightning" not in sys.modules:
        with paused_collector():
            import_lightning()
            gc.freeze()
        atexit.register(gc.freeze)


def _run(command: str = "--help", *argv: str) -> None:
    if command in ("--help", "-h"):
        print(_HELP)
    elif command == "--version":
        print(f"rl-lightning {__version__}")
    elif command == "presets":
        print(describe_presets())
    elif command in ("fit", "validate", "test"):
        _greet(command, argv)
        _import_quickly()
        import_module(f"{__name__}.training").TrainingCLI(args=[command, *argv], parser_kwargs={"prog": "rl-lightning"})
    elif command in COMMANDS:
        if command == "check":
            _greet(command, argv)
        _import_quickly()
        import_module(f"{__name__}.{command}").run(argv)
    else:
        hint = "" if command.startswith("-") else did_you_mean(command, COMMANDS)
        raise ConfigError(f"Start with a command ({', '.join(COMMANDS)}), not {command!r}.{hint}")
