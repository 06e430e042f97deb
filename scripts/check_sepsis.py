"""Hold BC, IQL and `estimate` to exact values on ICU-Sepsis (Choudhary et al., 2024).

    pip install icu-sepsis
    python scripts/check_sepsis.py iql --seeds 0 1 2

Logs are sampled from the benchmark's own tables, anew for each seed. A policy's value is d₀ᵀ(I − P)⁻¹r, and so has no
sampling error. A seed takes up to five minutes on one core.
"""

import argparse
import tempfile
import time
from functools import cache
from pathlib import Path
from typing import Any

import gymnasium as gym
import lightning as L
import numpy as np

from rl_lightning import BC, IQL, Algorithm, EnvDataModule, estimate

LIVE, SURVIVAL, ACTIONS = 713, 714, 25
UNIFORM = np.full((LIVE, ACTIONS), 1 / ACTIONS)
SMALL = {"hidden_sizes": [64, 64], "lr": 1e-3}


@cache
def env() -> Any:
    """One for everything, since its tables take 200 MB."""
    return gym.make("icu_sepsis:Sepsis/ICU-Sepsis-v2")


def tables() -> tuple[np.ndarray, np.ndarray]:
    """The chances of each first state, and of each next one [state, action, state]."""
    dynamics = env().unwrapped.dynamics
    return dynamics["d_0"], dynamics["tx_mat"][:LIVE]


def state_values(policy: np.ndarray) -> np.ndarray:
    moves = np.einsum("sa,san->sn", policy, tables()[1])
    return np.linalg.solve(np.eye(LIVE) - moves[:, :LIVE], moves[:, SURVIVAL])


def exact(policy: np.ndarray) -> float:
    return float(tables()[0][:LIVE] @ state_values(policy))


def greedy(scores: np.ndarray) -> np.ndarray:
    return np.eye(ACTIONS)[scores.argmax(1)]


def optimal() -> np.ndarray:
    policy, moves = UNIFORM, tables()[1]
    for _ in range(20):
        policy = greedy(moves[..., :LIVE] @ state_values(policy) + moves[..., SURVIVAL])
    return policy


def record(policy: np.ndarray, episodes: int, rng: np.random.Generator, path: Path) -> Path:
    def draw(cumulative: np.ndarray) -> np.ndarray:
        return (cumulative < cumulative[:, -1:] * rng.random((len(cumulative), 1))).sum(1)

    starts, moves = tables()
    moves, choices, steps = moves.cumsum(-1), policy.cumsum(-1), []
    episode, state = np.arange(episodes), rng.choice(len(starts), episodes, p=starts)
    while len(state):
        action = draw(choices[state])
        reached = draw(moves[state, action])
        steps.append(np.stack([episode, state, action, reached]))
        episode, state = episode[reached < LIVE], reached[reached < LIVE]
    table = np.concatenate(steps, 1)
    _, state, action, reached = table[:, table[0].argsort(kind="stable")]
    columns = {"observations": state, "actions": action, "rewards": reached == SURVIVAL, "terminals": reached >= LIVE}
    np.savez(path, **columns, timeouts=np.zeros(len(state), bool))
    return path


def data_of(logs: Path, **arguments: Any) -> EnvDataModule:
    return EnvDataModule(eval_env=env, demonstrations=logs, val_every=0, **arguments)


def train(model: Algorithm, logs: Path, steps: int) -> np.ndarray:
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    L.Trainer(**quiet, enable_model_summary=False, accelerator="cpu").fit(model, data_of(logs, total_steps=steps))
    chances = model.policy.probabilities_of(np.arange(LIVE)).astype(np.float64)
    return chances / chances.sum(1, keepdims=True)


def check_bc(rng: np.random.Generator, folder: Path, seed: int) -> dict[str, float]:
    """From 10,000 episodes of a policy that is optimal half the time."""
    teacher = (optimal() + UNIFORM) / 2
    clone = train(BC(**SMALL), record(teacher, 10_000, rng, folder / "mixed.npz"), 4000)
    return {"teacher": exact(teacher), "sampling": exact(clone), "mode": exact(greedy(clone))}


def check_iql(rng: np.random.Generator, folder: Path, seed: int) -> dict[str, float]:
    """From 10,000 episodes of the clinicians, with the default `beta` and scaling of rewards."""
    clinicians = env().unwrapped.expert_policy[:LIVE]
    logs, model = record(clinicians, 10_000, rng, folder / "clinicians.npz"), IQL(**SMALL, tau=0.02, gamma=1)
    value = exact(greedy(train(model, logs, 9000)))
    return {"clinicians": exact(clinicians), "mode": value, "raw beta": model.beta / model.policy.reward_unit.unit}


def check_estimate(rng: np.random.Generator, folder: Path, seed: int) -> dict[str, float]:
    """From 100,000 episodes of uniform actions, with the default settings."""
    data, best = data_of(record(UNIFORM, 100_000, rng, folder / "uniform.npz")), optimal()
    figures = {}
    for name, policy, table in ("uniform", "random", UNIFORM), ("optimal", best.argmax(1).__getitem__, best):
        result = estimate(policy, data, gamma=1, seed=seed, track=False)
        figures |= {name: exact(table), f"{name} estimated": result.value, f"{name} uncovered": result.uncovered_share}
    return figures


def main() -> None:
    checks = {"bc": check_bc, "iql": check_iql, "estimate": check_estimate}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checks", nargs="+", choices=checks)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    for name in options.checks:
        for seed in options.seeds:
            L.seed_everything(seed, verbose=False)
            start = time.process_time()
            with tempfile.TemporaryDirectory() as folder:
                figures = checks[name](np.random.default_rng(seed), Path(folder), seed)
            cells = ", ".join(f"{key} {value:.4f}" for key, value in figures.items())
            print(f"{name}, seed {seed}: {cells} ({time.process_time() - start:.0f} s)", flush=True)


if __name__ == "__main__":
    main()
