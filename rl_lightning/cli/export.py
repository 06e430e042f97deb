"""`export`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rl_lightning.cli.options import Command
from rl_lightning.errors import ConfigError
from rl_lightning.shipping.mlflow_model import log_policy
from rl_lightning.shipping.onnx_export import export_onnx


@dataclass
class Export:
    """What to make of the policy in --ckpt_path. `--model.KEY VALUE` changes how it acts, as it does for test.

    Args:
        output: The ONNX file. By default `policy.onnx` beside the checkpoint.
        format: An ONNX file, or a model in the checkpoint's MLflow run.
        register: The name under which an MLflow model also enters the registry.
    """

    output: str | None = None
    format: Literal["onnx", "mlflow"] = "onnx"
    register: str | None = None


def run(argv: Sequence[str]) -> None:
    command = Command("export", Export, argv)
    options, plan, checkpoint = command.options, command.plan, Path(command.config["ckpt_path"])
    if options.output if options.format == "mlflow" else options.register:
        raise ConfigError("--output goes with --format onnx, and --register with --format mlflow. Remove one.")
    if options.format == "mlflow":
        assert plan.saved is not None
        saved, now = (config["model"]["init_args"] for config in (plan.saved.config, plan.run_config()))
        changed = {name: value for name, value in now.items() if name in saved and saved[name] != value}
        # The plan has refused any code that the user did not name.
        uri = log_policy(checkpoint, options.register, trust=True, **changed)
        print(f"The policy is in MLflow. Open it with mlflow.pyfunc.load_model({uri!r})")
        return
    path = Path(options.output or checkpoint.with_name("policy.onnx")).expanduser()
    if path.suffix != ".onnx":
        raise ConfigError(f"--output must end in .onnx, as policy.onnx does, and {path} does not.")
    model = command.build("model")
    model.load_weights(checkpoint)
    tensors = export_onnx(model.policy, path)
    print(f"{path} acts in onnxruntime as {checkpoint} does. Its inputs and outputs:")
    print("\n".join(f"  {name:{max(map(len, tensors))}}  {kind}" for name, kind in tensors.items()))
