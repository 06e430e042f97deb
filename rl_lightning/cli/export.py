"""`export`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rl_lightning.cli.options import Command
from rl_lightning.errors import ConfigError
from rl_lightning.policies.games.draws import NOISE
from rl_lightning.runtime.checkpoint import KEY, read_checkpoint
from rl_lightning.runtime.trainer import local_path
from rl_lightning.runtime.trust import foreign_code
from rl_lightning.shipping.flat import FlatPolicy
from rl_lightning.shipping.mlflow_model import log_checkpoint
from rl_lightning.shipping.onnx_export import export_onnx


@dataclass
class Export:
    """What to make of the policy in --ckpt_path. `--model.KEY VALUE` changes how it acts, as it does for test.

    Args:
        output: The ONNX file. By default `policy.onnx` beside the checkpoint.
        format: An ONNX file, or a model in the checkpoint's MLflow run.
        register: The name under which an MLflow model also enters the registry.
        texts: More tasks for an ONNX file to list, beside those that the policy has learned from.
    """

    output: str | None = None
    format: Literal["onnx", "mlflow"] = "onnx"
    register: str | None = None
    texts: list[str] | None = None


def run(argv: Sequence[str]) -> None:
    command = Command("export", Export, argv)
    options, plan, checkpoint = command.options, command.plan, Path(command.config["ckpt_path"])
    if (options.output or options.texts) if options.format == "mlflow" else options.register:
        raise ConfigError(
            "--output and --texts go with --format onnx, and --register with --format mlflow. Remove one."
        )
    if options.format == "mlflow":
        # The plan has refused any code that the user did not name. What the file names in its place is left out.
        saved, described = read_checkpoint(checkpoint), plan.run_config()["model"]
        saved[KEY]["config"]["model"] = described
        uri = log_checkpoint(saved, options.register, bool(foreign_code({"model": described})), {})
        print(f"The policy is in MLflow. Open it with mlflow.pyfunc.load_model({uri!r})")
        return
    path = local_path("--output", options.output or checkpoint.with_name("policy.onnx"))
    if path.suffix != ".onnx":
        raise ConfigError(f"--output must end in .onnx, as policy.onnx does, and {path} does not.")
    model = command.build("model")
    model.load_weights(checkpoint)
    tensors = export_onnx(model.policy, path, options.texts or ())
    print(f"{path} acts in onnxruntime as {checkpoint} does. Its inputs and outputs:")
    print("\n".join(f"  {name:{max(map(len, tensors))}}  {kind}" for name, kind in tensors.items()))
    flat = FlatPolicy(model.policy)
    for name in flat.text_inputs:
        print(f"{name} is a text's vector. Look it up under the file's metadata key texts, to which --texts adds.")
    for name, words in flat.labels().items():
        print(f"In {name}, {', '.join(f'{index} is {word!r}' for index, word in enumerate(words))}.")
    if NOISE in tensors:
        print(
            f"It draws its moves: give {NOISE} fresh standard normal values. For zeros it draws its own, and each "
            "new session in a process repeats those."
        )
