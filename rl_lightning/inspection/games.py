"""What `check` says of a game."""

from rl_lightning.envs.spaces import Spaces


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
