"""A `model.zip`: its plain fields and its tensors. The pickles among its fields are never loaded."""

import base64
import io
import json
import pickle
import pickletools
import re
import warnings
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from rl_lightning.errors import CheckpointError, first_line
from rl_lightning.networks.sde import MAX_SQUASHED_MEAN
from rl_lightning.runtime.checkpoint import SB3_MARK

OFF_POLICY = ("DQN", "QRDQN", "SAC", "TQC", "TD3", "DDPG")
SUPPORTED = ("PPO", "A2C", "MaskablePPO", *OFF_POLICY)
# By the module of the policy's class. The file does not name its algorithm.
_FAMILIES = {
    "stable_baselines3.common.policies": "A2C",
    "stable_baselines3.dqn.policies": "DQN",
    "stable_baselines3.sac.policies": "SAC",
    "stable_baselines3.td3.policies": "TD3",
    "sb3_contrib.common.maskable.policies": "MaskablePPO",
    "sb3_contrib.common.recurrent.policies": "RecurrentPPO",
    "sb3_contrib.tqc.policies": "TQC",
    "sb3_contrib.qrdqn.policies": "QRDQN",
    "sb3_contrib.crossq.policies": "CrossQ",
    "sb3_contrib.ars.policies": "ARS",
}
_EXTRACTORS = ("FlattenExtractor", "NatureCNN", "CombinedExtractor")


@dataclass
class Archive:
    """A saved model that `convert` supports.

    Attributes:
        fields: The model's attributes. One that JSON cannot hold is a pickle, beside its own attributes as text.
        weights: The policy's state.
        variables: Tensors outside the policy, such as SAC's temperature.
    """

    path: Path
    fields: dict[str, Any]
    weights: dict[str, Tensor]
    variables: dict[str, Tensor]

    @classmethod
    def read(cls, path: Path) -> "Archive":
        members = _members(path)
        archive = cls(path, json.loads(members["data"]), {}, {})
        if archive.algorithm not in SUPPORTED:
            archive.refuse(f"holds {archive.algorithm}. It reads {', '.join(SUPPORTED)}")
        clip = archive.fields["policy_kwargs"].get("clip_mean", MAX_SQUASHED_MEAN)
        if archive.fields.get("use_sde") and clip != MAX_SQUASHED_MEAN:
            archive.refuse(f"has a clip_mean of {clip}, where gSDE here always has {MAX_SQUASHED_MEAN:g}")
        extractor = class_in(archive.fields["policy_kwargs"].get("features_extractor_class"))
        if extractor and extractor not in [f"stable_baselines3.common.torch_layers.{name}" for name in _EXTRACTORS]:
            archive.refuse(f"has a features extractor of its own, {extractor}, whose code is not plain data")
        archive.weights = archive._tensors(members["policy.pth"])
        if "pytorch_variables.pth" in members:
            archive.variables = archive._tensors(members["pytorch_variables.pth"])
        return archive

    @property
    def algorithm(self) -> str:
        fields, module = self.fields, self.fields["policy_class"].get("__module__")
        family = _FAMILIES.get(module, f"a policy class from {module}")
        if family == "A2C":
            return "PPO" if "clip_range" in fields else "TRPO" if "cg_max_steps" in fields else family
        return "DDPG" if family == "TD3" and (fields["policy_delay"], fields["target_noise_clip"]) == (1, 0) else family

    def refuse(self, why: str) -> NoReturn:
        raise CheckpointError(f"convert does not support {self.path}, which {why}.")

    def pickled(self, name: str) -> bytes:
        return base64.b64decode(self.fields[name][":serialized:"])

    def literals(self, name: str) -> list[Any]:
        """The numbers and words in a field's pickle, which is only disassembled."""
        with suppress(ValueError):
            codes = pickletools.genops(self.pickled(name))
            return [value for code, value, _ in codes if re.search("BININT|BINFLOAT|UNICODE", code.name)]
        return []

    def _tensors(self, content: bytes) -> dict[str, Tensor]:
        try:
            with warnings.catch_warnings(action="ignore"):
                return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise CheckpointError(f"{self.path} is damaged: its weights are not plain tensors.") from None


def class_in(text: Any) -> str | None:
    """The path in `<class 'module.Name'>`."""
    return None if text is None else re.sub(r"^<class '(.*)'>$", r"\1", str(text))


def _members(path: Path) -> dict[str, bytes]:
    try:
        with path.open("rb") as file:
            if not b"PK\x03\x04".startswith(file.read(4)):
                raise CheckpointError(f"{path} is not a Stable-Baselines3 model, which is a zip archive.")
    except OSError as error:
        raise CheckpointError(f"Cannot open {path}: {error.strerror}. Check the path.") from None
    if not zipfile.is_zipfile(path):
        raise CheckpointError(f"{path} is truncated: its end is missing. Copy it again.")
    try:
        with zipfile.ZipFile(path) as archive:
            # A model that was unpacked and packed again may have gained a folder.
            folders = [name.removesuffix(SB3_MARK) for name in archive.namelist() if Path(name).name == SB3_MARK]
            wanted = {folder + name: name for folder in folders for name in ("data", "policy.pth")}
            wanted |= {f"{folder}pytorch_variables.pth": "pytorch_variables.pth" for folder in folders}
            members = {wanted[name]: archive.read(name) for name in archive.namelist() if name in wanted}
    except Exception as error:
        raise CheckpointError(f"{path} is damaged ({first_line(error):.120}). Use another copy.") from None
    if len(folders) != 1:
        raise CheckpointError(f"{path} is not a Stable-Baselines3 model. Give the file that `model.save` wrote.")
    return members
