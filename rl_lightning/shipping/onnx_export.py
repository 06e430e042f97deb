"""A policy as one ONNX file."""

import copy
import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor, nn

from rl_lightning.envs.observations import Columns
from rl_lightning.errors import ExportError, first_line
from rl_lightning.naming import import_extra
from rl_lightning.objectives.denoising import NoiseSchedule
from rl_lightning.policies.base import Policy
from rl_lightning.policies.chunks import ChunkPolicy
from rl_lightning.policies.diffusion import DenoisingPolicy
from rl_lightning.runtime.checkpoint import write_atomically
from rl_lightning.shipping.check import check_against_policy
from rl_lightning.shipping.flat import FlatPolicy

MAX_SAMPLING_STEPS = 20
MAX_LISTED_TEXTS = 1000
_OTHERWISE = "It can still be shipped with --format mlflow."


def export_onnx(policy: Policy, output: str | PathLike[str], texts: Sequence[str] = ()) -> dict[str, str]:
    """Write what `act` does by default as an ONNX graph, once onnxruntime has been seen to take the same actions.

    Args:
        policy: From `load_policy`, `make_policy` or a model.
        output: The file to write.
        texts: A text goes in as its vector. The file's metadata lists the vectors of these, and of the texts that the
            policy knows.

    Returns:
        Each input's and output's dtype and shape by name, such as `"float32[batch, 4]"`.
    """
    runtime = import_extra("onnxruntime", "onnx", "Exporting")
    import_extra("onnxscript", "onnx", "Exporting")
    if isinstance(policy, DenoisingPolicy) and policy.sampling_steps > MAX_SAMPLING_STEPS:
        sampler = "--model.sampler ddim and " * isinstance(policy.schedule, NoiseSchedule)
        raise ExportError(
            f"The graph would repeat the U-Net for each of {policy.sampling_steps} sampling steps. Export with "
            f"{sampler}--model.sampling_steps {MAX_SAMPLING_STEPS} or fewer. {_OTHERWISE}"
        )
    flat = FlatPolicy(copy.deepcopy(policy).cpu().float()).eval().requires_grad_(False)
    # A copy of one that is in the background is plain.
    if isinstance(flat.policy, ChunkPolicy) and flat.policy.is_delayed:
        raise ExportError("A delay is only simulated, and no graph has it. Export the policy from before delayed().")
    # Two rows, since a size of one would be taken for a constant.
    inputs = flat.with_vectors(flat.blank_inputs(2))
    metadata = flat.metadata() | _text_table(flat, texts)
    with torch.no_grad():
        outputs = {name: value.numpy() for name, value in flat(inputs).items()}
    options = runtime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    try:
        graph = _translate(flat, inputs, list(outputs), metadata)
        session = runtime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise ExportError(f"{type(policy).__name__} cannot go to ONNX: {_cause(error)}. {_OTHERWISE}") from error

    def run(given: Columns) -> Columns:
        return dict(zip(outputs, session.run(None, flat.with_vectors(given)), strict=True))

    check_against_policy(flat, run)
    write_atomically(Path(output).expanduser(), lambda file: file.write(graph))
    return {
        name: f"{value.dtype}[{', '.join(['batch', *map(str, value.shape[1:])])}]"
        for name, value in (inputs | outputs).items()
    }


def _text_table(flat: FlatPolicy, texts: Sequence[str]) -> dict[str, str]:
    reader, given = flat.policy.texts, [texts] if isinstance(texts, str) else list(texts)
    if not flat.text_inputs:
        if given:
            raise ExportError("The policy observes no text. Leave texts out.")
        return {}
    known = sorted(reader.known) if reader.known and len(reader.known) <= MAX_LISTED_TEXTS else []
    return {"texts": json.dumps({text: reader.vector(text).tolist() for text in (*known, *given)})}


class _Positional(nn.Module):
    def __init__(self, flat: FlatPolicy, names: list[str]) -> None:
        super().__init__()
        self.flat, self.names = flat, names

    def forward(self, values: list[Tensor]) -> list[Tensor]:
        return list(self.flat(dict(zip(self.names, values, strict=True))).values())


def _translate(flat: FlatPolicy, inputs: Columns, outputs: list[str], metadata: dict[str, str]) -> bytes:
    examples, batch = [torch.from_numpy(value) for value in inputs.values()], torch.export.Dim("batch")
    with _quietly(), torch.no_grad():
        program = torch.onnx.export(
            _Positional(flat, list(inputs)).eval(),
            (examples,),
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=([{0: batch} for _ in examples],),
            verbose=False,
        )
    assert program is not None
    if any(isinstance(value.shape[0], int) for value in program.model.graph.inputs):  # type: ignore[index]
        raise ValueError("its code fixes the batch's size. Use x.shape[0] there, not len(x)")
    for number, node in enumerate(program.model.graph.all_nodes()):
        if "index_select" in str(node.name) and node.op_type == "Gather" and node.inputs[0].shape == [1]:  # type: ignore[union-attr]
            # The lookup of `guarded_index`. A runtime's error quotes its name.
            node.name = f"an_integer_input_is_outside_its_space_{number}"
        # Stack traces, with the paths of this machine.
        node.metadata_props.clear()
    program.model.metadata_props.update(metadata)
    return program.model_proto.SerializeToString()


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter reports on its own inner workings, and prints whole graphs when it fails."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(level)


def _cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    if "DataDependent" in type(error).__name__:
        return "its code branches on a tensor's value, and a graph has one path"
    return first_line(error)[:200]
