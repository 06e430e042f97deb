"""Writes plant.csv: 500 days of a heated room, whose operator is erratic and keeps it too cool."""

import csv
from collections.abc import Callable, Iterator

import numpy as np

Controller = Callable[[dict[str, float]], float]


def run_day(controller: Controller, rng: np.random.Generator, hours: int = 24) -> Iterator[dict[str, float]]:
    room, outside = rng.uniform(16, 24), rng.uniform(-5, 10)
    for hour in range(hours):
        power = float(np.clip(controller({"room": room, "outside": outside}), 0, 8))
        warmer = room + 0.1 * (outside - room) + 0.6 * power + rng.normal(0, 0.1)
        profit = 10 - (warmer - 21) ** 2 - power
        yield {"hour": hour, "room": room, "outside": outside, "power": power, "profit": profit}
        room = warmer


def write_logs(path: str = "plant.csv", days: int = 500) -> None:
    rng = np.random.default_rng(0)

    def operator(seen: dict[str, float]) -> float:
        return 2.5 + 0.4 * (19 - seen["room"]) + rng.normal(0, 1.5)

    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, ["day", "hour", "room", "outside", "power", "profit"])
        writer.writeheader()
        writer.writerows({"day": day} | row for day in range(days) for row in run_day(operator, rng))


if __name__ == "__main__":
    write_logs()
