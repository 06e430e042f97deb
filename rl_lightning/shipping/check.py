"""Comparing an exported policy with `Policy.act`, over short episodes of made-up observations."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rl_lightning.envs import trees
from rl_lightning.envs.observations import Columns
from rl_lightning.errors import ExportError
from rl_lightning.policies.games.draws import NOISE, NoiseStreams
from rl_lightning.policies.planner import PlanningPolicy
from rl_lightning.shipping.flat import MEMORY, MOVER, NEXT_MEMORY, Agent, FlatPolicy

EPISODES = 8
_STEPS = 4
# As a share of each value, plus as much of half the action's range.
_TOLERANCE = 1e-3


def check_against_policy(flat: FlatPolicy, run: Callable[[Columns], Columns]) -> None:
    """Raise unless `run`, fed its own memory, takes the policy's actions."""
    rng, policy = np.random.default_rng(0), flat.policy
    steps = [_sample_inputs(flat, rng) for _ in range(_STEPS + getattr(policy, "n_action_steps", 0))]
    if flat.draws:
        streams = NoiseStreams(range(EPISODES), steps[0][NOISE].shape[1:])
        steps = [inputs | {NOISE: streams.draw(EPISODES)} for inputs in steps]
    memory = {name: value for name, value in steps[0].items() if name.startswith(MEMORY)}
    outputs = []
    for inputs in steps:
        outputs.append(run(inputs | memory))
        memory = {name: outputs[-1][NEXT_MEMORY + name.removeprefix(MEMORY)] for name in memory}
    alone = run({name: value[:1] for name, value in steps[0].items()})
    rows = [*enumerate([outputs] * EPISODES), (0, [alone])]
    failures = [failure for row, given in rows if (failure := _first_difference(flat, steps, given, row))]
    # A planner ranks hundreds of plans, and rounding can swap two that are nearly tied.
    if len(failures) > (2 if isinstance(policy, PlanningPolicy) else 0):
        raise ExportError(f"The exported policy does not act as the checkpoint's does: {failures[0]}.")


def _first_difference(flat: FlatPolicy, steps: list[Columns], outputs: list[Columns], row: int) -> str | None:
    flat.policy.reset(row if flat.draws else None)
    try:
        for step, (inputs, given) in enumerate(zip(steps, outputs, strict=False)):
            for name, wanted, slack in _wanted(flat, {name: value[row] for name, value in inputs.items()}):
                if not (np.abs(given[name][row].astype(np.float64) - wanted) <= slack).all():
                    return f"at step {step}, {name} is {given[name][row]} and should be {wanted}"
    finally:
        flat.policy.reset()
    return None


def _wanted(flat: FlatPolicy, row: Columns) -> Iterator[tuple[str, np.ndarray, Any]]:
    """The playing agents' outputs for one row of the inputs: each one's name, its value, and how far it may be off."""
    policy, agents = flat.policy, flat.agents
    seen = {
        slot: trees.assemble(each.observation.space, (row[each.observation_name(e)] for e in each.observation.entries))
        for slot, each in agents.items()
    }
    masks = {slot: row.get(f"action_mask{agent.suffix}") for slot, agent in agents.items()}
    if (team := flat.spaces.team) is None:
        yield from _leaves(agents[0], policy.act(seen[0], masks[0]))
        return
    playing = np.flatnonzero(flat.alive(row)).tolist()
    observed, allowed = ({team.agents[slot]: each[slot] for slot in playing} for each in (seen, masks))
    if flat.is_game and team.sizes:
        chances = policy.probabilities_of(observed, allowed)
        for slot in (slot for slot in playing if agents[slot].action.sizes):
            yield agents[slot].probabilities_name(), chances[slot][team.offered[slot]], _TOLERANCE
    actions = team.by_agent(policy.act(observed, allowed, deterministic=not flat.draws))
    for slot in playing:
        yield from _leaves(agents[slot], actions[team.agents[slot]])


def _leaves(agent: Agent, action: Any) -> Iterator[tuple[str, np.ndarray, Any]]:
    for name, (path, leaf) in zip(agent.action_names(), trees.leaves(agent.action.space), strict=True):
        wanted, (low, high) = np.asarray(trees.at(action, path)), trees.bounds(leaf)
        yield name, wanted, _TOLERANCE * ((high - low) / 2 + np.abs(wanted)) if wanted.dtype.kind == "f" else 0


def _sample_inputs(flat: FlatPolicy, rng: np.random.Generator) -> Columns:
    inputs = flat.blank_inputs(EPISODES)
    for agent in flat.agents.values():
        for entry, (_, leaf) in zip(agent.observation.entries, trees.leaves(agent.observation.space), strict=True):
            column = inputs[agent.observation_name(entry)]
            if entry.kind == "text":
                column[:] = rng.choice(np.array(sorted(flat.policy.texts.known or ["left", "right"]), object), EPISODES)
            elif entry.sizes:
                column[:] = rng.integers(np.reshape(entry.sizes, entry.shape), size=column.shape) + entry.start
            elif (moments := flat.policy.normalizer.moments_of(entry.name)) and column.dtype.kind == "f":
                # Far from its statistics every value would be clipped, and a wrong scale would go unseen.
                column[:] = rng.normal(moments.mean, moments.std, column.shape)
            else:
                values = rng.uniform(*trees.bounds(leaf), column.shape)
                column[:] = values if column.dtype.kind == "f" else np.abs(values).round()
        if (mask := inputs.get(f"action_mask{agent.suffix}")) is not None:
            mask[:] = rng.random(mask.shape) < 0.5
            mask |= agent.action.is_stuck(mask).repeat(agent.action.sizes, axis=1)
    if flat.spaces.takes_turns:
        inputs[MOVER][:] = rng.choice(list(flat.agents), EPISODES)
    elif flat.spaces.team:
        alive = inputs["alive"]
        alive &= rng.random(alive.shape) < 0.8
        # `act` insists on a mask, so one agent that has one always plays.
        alive[:, max(flat.agents, key=lambda slot: f"action_mask{flat.agents[slot].suffix}" in inputs)] = True
    return inputs
