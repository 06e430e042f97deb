"""A text to a vector [TEXT_FEATURES]: by its words alone, or by a pretrained encoder. Neither way learns."""

import hashlib
import math
import re
import zlib
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F

from rl_lightning.envs.observations import TEXT_FEATURES
from rl_lightning.errors import CheckpointError
from rl_lightning.naming import import_extra
from rl_lightning.networks.pretrained import Source, make_model, own_settings

_ARGUMENT = "text_encoder"
_CLASSES = {"bert": "BertModel", "distilbert": "DistilBertModel", "mpnet": "MPNetModel"}
_CLASSES |= {"roberta": "RobertaModel", "xlm-roberta": "XLMRobertaModel"}
# A vector's length. Two tasks then lie about as far apart as two one-hot choices, or further.
_LENGTH = 4.0
# The whole text's share, which keeps two long ones apart that differ in a word.
_WHOLE = 1 / 8


def word_vector(text: str) -> np.ndarray:
    """A sum of fixed random codes (Weinberger et al., 2009): of each word, each word at its place, and the whole.

    A network's first layer learns an embedding for each, and there is no table on which ranks would have to agree.
    """
    words = [(place, word) for place, word in enumerate(re.findall(r"\w+|\W", text)) if word != " "]
    by_words = _code([part for place, word in words for part in (word, f"{place} {word}")])
    return (_LENGTH * (math.sqrt(1 - _WHOLE) * by_words + math.sqrt(_WHOLE) * _code([f" {text}"]))).astype(np.float32)


def _code(parts: list[str]) -> np.ndarray:
    """Of length 1."""
    hashes = (hashlib.shake_128(part.encode(errors="surrogatepass")).digest(TEXT_FEATURES // 8) for part in parts)
    total = (2.0 * np.unpackbits(np.frombuffer(b"".join(hashes), np.uint8)) - 1).reshape(-1, TEXT_FEATURES).sum(0)
    return total / np.linalg.norm(total)


class TextEncoder:
    """A frozen sentence encoder. It is no module, and so stays on the CPU in float32 wherever its policy goes.

    Args:
        saved: All that it is made from, as tensors and primitives.
    """

    def __init__(self, saved: dict[str, Any]) -> None:
        if _checksum(saved["weights"]) != saved["checksum"]:
            raise CheckpointError("The checkpoint's text encoder is damaged: a checksum fails. Use another copy.")
        # A checkpoint's tensors would hold its file open.
        weights = {name: value.clone() for name, value in saved["weights"].items()}
        self.saved: dict[str, Any] = saved | {"weights": weights, "projection": saved["projection"].clone()}
        self._model = make_model(saved["config"], _CLASSES, _ARGUMENT, dict(weights)).requires_grad_(False)
        self._tokenizer = import_extra("tokenizers", "pretrained", _ARGUMENT).Tokenizer.from_str(saved["tokenizer"])
        self._tokenizer.no_padding()
        # RoBERTa and its kin keep their first two positions for padding.
        self._tokenizer.enable_truncation(self._model.config.max_position_embeddings - 2)

    @classmethod
    def fetch(cls, name: str) -> Self:
        source = Source(name, _ARGUMENT)
        config = own_settings(source.settings("config.json"), _CLASSES, _ARGUMENT)
        pooling = source.settings("1_Pooling/config.json", is_needed=False)
        saved: dict[str, Any] = {"name": name, "config": config, "tokenizer": source.text("tokenizer.json")}
        saved["weights"] = source.weights()
        saved["takes_first"] = bool(pooling.get("pooling_mode_cls_token") or pooling.get("pooling_mode") == "cls")
        with source.reading():
            # One size for all encoders. It keeps every distance in a narrower one, and about keeps a wider one's.
            projection = torch.empty(TEXT_FEATURES, config.get("dim") or config["hidden_size"], dtype=torch.float32)
            torch.nn.init.orthogonal_(projection, generator=torch.Generator().manual_seed(0))
            return cls(saved | {"projection": projection, "checksum": _checksum(saved["weights"])})

    def __call__(self, text: str) -> np.ndarray:
        """A text that is too long for the model is read in parts, which are averaged."""
        encoded = self._tokenizer.encode(text.encode(errors="replace").decode())
        with torch.inference_mode(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
            parts = [self._model(torch.tensor([part.ids]))[0][0] for part in (encoded, *encoded.overflowing)]
            pooled = torch.cat([part[:1] if self.saved["takes_first"] else part for part in parts]).mean(0)
            return _LENGTH * F.normalize(self.saved["projection"] @ pooled, dim=0).numpy()


def _checksum(weights: dict[str, torch.Tensor]) -> int:
    total = 0
    for _, value in sorted(weights.items()):
        total = zlib.crc32(value.flatten().view(torch.uint8).numpy(), total)  # type: ignore[arg-type]
    return total
