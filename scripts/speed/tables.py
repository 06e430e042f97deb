"""The benchmark's table and closing lines. Every ratio is taken within a repeat, of runs that took turns."""

from dataclasses import dataclass
from statistics import geometric_mean, median

from speed.works import Work

RIVALS = {"sb3": "SB3", "sbx": "SBX", "rejax": "rejax"}
NAMES = RIVALS | {"rejax": "rejax, on its own envs", "torchrl": "TorchRL"}
NAMES |= {"ours-compiled": "ours, compiled", "ours-eager": "ours, `compile` off"}
DEFAULTS = "ours", "ours-compiled"
MEAN_OF = "a2c", "ppo", "ppo-long", "dqn", "sac"


@dataclass(frozen=True)
class Figures:
    """Of one run. The speed is in steps per second, and the times are in seconds."""

    speed: float
    start: float
    compile: float
    megabytes: float
    recent_return: float | None


# A work's runs by library. The first repeat has cold caches.
Repeats = list[dict[str, Figures]]


def header() -> str:
    titles = "Work", "Library", "Steps/s", *(f"× {name}" for name in RIVALS.values())
    titles += "Start, s", "Compile, cold / cached", "MB", "Returns"
    return f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|"


def ratios(repeats: Repeats, library: str, rival: str, figure: str = "speed") -> list[float]:
    return [getattr(runs[library], figure) / getattr(runs[rival], figure) for runs in repeats]


def spread(values: list[float]) -> str:
    return f"{median(values):.2f} ({min(values):.2f}–{max(values):.2f})"


def cached(repeats: Repeats) -> Repeats:
    return repeats[1:] or repeats


def rows(work: Work, repeats: Repeats) -> list[str]:
    """Ours is compared with every rival, and the others with SB3."""
    lines = []
    for library in repeats[0]:
        runs, warm = ([each[library] for each in chosen] for chosen in (repeats, cached(repeats)))
        rivals = (RIVALS.keys() if library in DEFAULTS else {"sb3"}) & repeats[0].keys() - {library}
        cells = [
            "" if lines else work.title,
            NAMES.get(library, library),
            f"{median(each.speed for each in runs):,.0f}",
            *(spread(ratios(repeats, library, rival)) if rival in rivals else "" for rival in RIVALS),
            f"{median(each.start for each in warm):.1f}",
            f"{runs[0].compile:.1f} / {median(each.compile for each in warm):.1f}",
            f"{max(each.megabytes for each in runs):,.0f}",
            " / ".join(f"{each.recent_return:.0f}" for each in runs if each.recent_return is not None),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def closing_lines(results: dict[str, Repeats], ours: str = "ours") -> list[str]:
    """Ours beside SB3, given the repeats by work."""
    results = {name: repeats for name, repeats in results.items() if {ours, "sb3"} <= repeats[0].keys()}
    lines = []
    if results.keys() >= set(MEAN_OF):
        by_repeat = zip(*(ratios(results[name], ours, "sb3") for name in MEAN_OF), strict=True)
        means = [geometric_mean(each) for each in by_repeat]
        lines.append(f"Speed × SB3, as the geometric mean of {', '.join(MEAN_OF)}: {spread(means)} over the repeats")
    if results:
        starts = [median(ratios(cached(repeats), ours, "sb3", "start")) for repeats in results.values()]
        peaks = [max(ratios(repeats, ours, "sb3", "megabytes")) for repeats in results.values()]
        lines.append(f"Start-up × SB3: {spread(starts)} over the works")
        lines.append(f"Peak memory × SB3, with every child process: {spread(peaks)} over the works")
    return lines
