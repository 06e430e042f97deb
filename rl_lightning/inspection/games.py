"""What `check` says of a game."""

from contextlib import closing
from dataclasses import replace

import torch

from rl_lightning import randomness
from rl_lightning.data.collector import Collector
from rl_lightning.envs.making import start_envs
from rl_lightning.envs.spaces import Spaces
from rl_lightning.policies.baselines import RandomPolicy
from rl_lightning.runtime.datamodule import EnvDataModule

_AUDITED_STEPS = 500


def describe_game(spaces: Spaces) -> dict[str, str]:
    team = spaces.team
    assert team is not None
    assert team.rules is not None
    moves = "take turns" if spaces.takes_turns else "move at once"
    facts = {
        "Game": f"the agents {moves}, and {'share one reward' if team.rules.shares_reward else 'each earns its own'}"
    }
    sides = (f"{name} ({', '.join(str(team.agents[seat]) for seat in seats)})" for name, seats in spaces.sides.items())
    facts["Sides"] = "; ".join(sides) if len(spaces.sides) > 1 else "one network plays every seat"
    hidden = "drawn, since it may hide information (metadata['perfect_information'] says that it does not)"
    return facts | {"Deployed moves": "the best ones" if spaces.takes_best(None) else hidden}


def audit_payments(data: EnvDataModule, most_steps: int) -> str | None:
    """What is wrong with the rewards that a turn-based env's `last()` pays under random play, if anything."""
    from rl_lightning.inspection.payments import Audited

    recipe = data.stage_envs.recipe
    audited = replace(recipe, wrappers=[*recipe.wrappers, Audited])
    with randomness.forked(torch.device("cpu")), closing(start_envs(audited, 1, recipe.drop)) as envs:
        randomness.seed_globals(data.seed or 0)
        collector = Collector(envs, lambda env, episode: episode)
        collector.attach(RandomPolicy(envs.spaces))
        collector.reset()
        collector.collect(min(most_steps, _AUDITED_STEPS), random=True)
        return envs.call("fault_in_payments")[1][0]
