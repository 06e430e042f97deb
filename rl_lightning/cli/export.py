"""`export`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rl_lightning.cli.arguments import Arguments
from rl_lightning.cli.options import describe_command
from rl_lightning.cli.plan import Plan
from rl_lightning.cli.recipes import build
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


def run(arguments: Arguments) -> None:
    plan = Plan("export", arguments.layers, Export, needs_env=False)
    if describe_command(plan, arguments):
        return
    plan.check_complete()
    options, checkpoint = plan.options, Path(plan.start.ckpt_path or "")
    if options.output if options.format == "mlflow" else options.register:
        raise ConfigError("--output goes with --format onnx, and --register with --format mlflow. Remove one.")
    if options.format == "mlflow":
        assert plan.saved is not None
        saved, now = (config["model"]["init_args"] for config in (plan.saved.config, plan.config()))
        changed = {name: value for name, value in now.items() if name in saved and saved[name] != value}
        # The plan has refused any code that the user did not name.
        uri = log_policy(checkpoint, options.register, trust=True, **changed)
        print(f"The policy is in MLflow. Open it with mlflow.pyfunc.load_model({uri!r})")
        return
    path = Path(options.output or checkpoint.with_name("policy.onnx")).expanduser()
    if path.suffix != ".onnx":
        raise ConfigError(f"--output must end in .onnx, as policy.onnx does, and {path} does not.")
    model = build(plan.model)
    model.load_weights(checkpoint)
    tensors = export_onnx(model.policy, path)
    print(f"{path} acts in onnxruntime as {checkpoint} does. Its inputs and outputs:")
    print("\n".join(f"  {name:{max(map(len, tensors))}}  {kind}" for name, kind in tensors.items()))
