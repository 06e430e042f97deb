"""The tuned configs that ship with the package, named `<algorithm>/<task>`."""

import os
from pathlib import Path

from rl_lightning.errors import ConfigError, did_you_mean

_PACKAGE = Path(__file__).parent.parent
# A wheel holds them inside the package, and a checkout beside it.
FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def presets() -> dict[str, Path]:
    return {f"{path.parent.name}/{path.stem}": path for path in sorted(FOLDER.glob("*/*.yaml"))}


def describe_presets() -> str:
    """One line per preset: its name, and the comment that opens its file."""
    files = presets()
    width = max(map(len, files))
    first_lines = {name: path.read_text(encoding="utf-8").partition("\n")[0] for name, path in files.items()}
    return "\n".join(f"{name:{width}}  {line.lstrip('# ')}" for name, line in first_lines.items())


def find_config(name: str) -> Path:
    """The file that `--config NAME` means: a path if one exists, and otherwise a preset."""
    path = Path(os.path.expanduser(name))
    if os.path.exists(path) and not os.path.isdir(path):
        return path
    shipped = presets()
    if preset := shipped.get(name.lower().replace("\\", "/").removesuffix(".yaml")):
        return preset
    nearby = map(str, path.parent.glob("*.y*ml"))
    hint = did_you_mean(name, [*shipped, *nearby])
    raise ConfigError(
        f"--config {name!r} is neither a file nor a preset.{hint} `rl-lightning presets` lists the presets."
    )
