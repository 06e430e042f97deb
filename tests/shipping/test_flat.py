"""The tensor form of a policy takes the actions of `act`, for every kind of space and team."""

from functools import partial

import pytest
import torch

from rl_lightning.shipping.check import check_against_policy
from rl_lightning.shipping.flat import FlatPolicy
from tests.envs.test_multi_agent import HYBRID, TEAMS, Shifts
from tests.envs.test_spaces import BOUNDS, OBSERVATIONS, SPACES
from tests.probes import Strict, check_action
from tests.shipping.test_onnx import shaken
from tests.support import fit, small

MASKED_HYBRID = {"actions": HYBRID, "masks": {"b": [1, 0, 0, 1, 1, 0], "c": [0, 1, 1]}}


def checked(model, env, **data):
    fit(model, env, 0, normalize_observations=True, **data)
    flat = FlatPolicy(shaken(model.policy)).eval()

    @torch.no_grad()
    def run(inputs):
        return {name: value.numpy() for name, value in flat(inputs).items()}

    check_against_policy(flat, run)
    return flat.blank_inputs(1), run(flat.blank_inputs(1))


@pytest.mark.parametrize(
    ("observations", "actions"),
    [*((space, space) for space in SPACES[:-1]), *((space, BOUNDS) for space in OBSERVATIONS)],
    ids=str,
)
def test_any_space(observations, actions):
    _, outputs = checked(small("ppo"), partial(Strict, observations, actions))
    check_action(actions, outputs["action"][0, ...])


def test_nested_entries_go_by_their_dotted_keys():
    inputs, outputs = checked(small("ppo"), partial(Strict, SPACES[-1], SPACES[-1]))
    keys = ["z.0", "z.1", "a.bits", "a.box"]
    assert (list(inputs), list(outputs)) == tuple(
        [f"{root}.{key}" for key in keys] for root in ("observation", "action")
    )


@pytest.mark.parametrize(("name", "arguments"), [*TEAMS.values(), ("ppo", MASKED_HYBRID)], ids=[*TEAMS, "padded masks"])
def test_any_team_goes_by_its_agents_names(name, arguments):
    own = {"max_episode_steps": None} if "qmix" in name else {"recurrent": True}
    model = small(name, **own)
    inputs, outputs = checked(model, partial(Shifts, **arguments), frame_stack=2)
    for names, root in ((inputs, "observation."), (outputs, "action.")):
        assert {name.split(".")[1] for name in names if name.startswith(root)} == {"a", "b", "c"}
