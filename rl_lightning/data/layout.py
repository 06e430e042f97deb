"""The one data layout, and how an algorithm declares what it learns from.

Experience is a table of rows. Row t of an episode holds:

| Column                           | Meaning                                                          |
|----------------------------------|------------------------------------------------------------------|
| `observation`, `observation.KEY` | observation t: one column per entry of the space, one frame each |
| `action_mask`                    | the choices that were legal there, if the env has masks          |
| `action`                         | the action taken there: choices, then continuous values          |
| `reward`                         | the reward that followed                                         |
| `first`                          | the episode starts here                                          |
| `terminated`, `truncated`        | this action ended the episode                                    |
| `valid`                          | an action was taken here                                         |

An episode's final observation has a row of its own, with every flag false and a zero reward, so the next
observation of a valid row is always the next row. The collector emits flat rows in time order, with an `env`
column. Algorithms receive columns shaped [batch, time, ...].
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from rl_lightning import checks

if TYPE_CHECKING:
    from rl_lightning.data.buffers import ReplayBuffer

# In a game, a rollout is one side's. It has a column of this name and the side's index, which holds each row's seat.
SIDE = "side."


def side_of(batch: Iterable[str]) -> int:
    """The index of a batch's side, from the names of its columns. Outside a game it is 0."""
    for name in batch:
        if name.startswith(SIDE):
            return int(name.removeprefix(SIDE))
    return 0


def is_observation(column: str) -> bool:
    return column == "observation" or column.startswith("observation.")


@dataclass(frozen=True)
class Window:
    """Consecutive rows of one env. A transition is a window of 2, an n-step return one of n + 1.

    Args:
        length: Rows in the window. None is for a buffer of episodes, which then pads to the longest that it drew.
        edge: What a window does at its episode's end. `stop` pads with the final observation's row, `repeat`
            does too but keeps the last action in the padding, and `cross` runs on into the next episode.
            Padding is never `valid`.
        frame_stack: Above 1, observation columns come back as [batch, time, frame_stack, ...], oldest frame
            first, with an episode's first frame standing in for those before it.
    """

    length: int | None
    edge: Literal["stop", "repeat", "cross"] = "stop"
    frame_stack: int = 1

    def __post_init__(self) -> None:
        if self.length is not None:
            checks.count("A window's length", self.length)
        checks.one_of("A window's edge", self.edge, ("stop", "repeat", "cross"))
        checks.count("frame_stack", self.frame_stack)


@dataclass(frozen=True)
class Rollouts:
    """Learn on-policy: each round brings the last `steps` steps of every env, once.

    Args:
        steps: Steps per env in a round.
        recorded: Parts of the policy's memory that become columns, as they were before each row's action.
        multiple: Where one round would dwarf the run's budget, `steps` is cut to a multiple of this.
        head_starts: Shorten each env's first episode at random, so that a rollout sees every phase of an episode.
    """

    steps: int
    recorded: tuple[str, ...] = ()
    multiple: int = 1
    head_starts: bool = False


@dataclass(frozen=True)
class Replay:
    """Learn off-policy, from windows sampled out of a buffer.

    Args:
        window: What one sample is.
        batch_size: Windows in a batch, per rank.
        round_steps: Steps that a rank collects in a round, rounded up to one step of every env.
        replay_ratio: Updates per step that a rank collects.
        warmup_steps: Steps of uniformly random legal actions before the first update.
        default_buffer: Makes the buffer when the user names none.
        recorded: As for `Rollouts`.
        warmup_yields: Nobody chose that warm-up, so it gives way where it would take a run's whole budget.
        whole_episodes: Each window is an episode from its start, and so needs a buffer that stores episodes.
        catch_up: The warm-up's steps earn updates too, which are all made when it ends.
        rewrites: The algorithm writes newer values of its recorded columns back, where the buffer allows it.
        online: A batch first takes new windows, which must `cross`. Prioritised buffers and reservoirs draw as ever.
        normalizes_rewards: For this algorithm, the data's `normalize_rewards` of `auto` means true.
        return_limit: Normalised rewards are scaled down further, if the returns so far would be larger than this.
    """

    window: Window
    batch_size: int
    round_steps: int
    replay_ratio: float
    warmup_steps: int
    default_buffer: Callable[[], "ReplayBuffer"] = field(compare=False)
    recorded: tuple[str, ...] = ()
    whole_episodes: bool = False
    catch_up: bool = False
    rewrites: bool = False
    online: bool = False
    warmup_yields: bool = False
    normalizes_rewards: bool = False
    return_limit: float | None = None


@dataclass(frozen=True)
class Imitation:
    """Learn from demonstrations alone. A sample is one step's observation, and the actions around it.

    Observation columns are [batch, (frames,) ...], and any `action_mask` is that step's. `action` is [batch, actions,
    size], and repeats the episode's first or last action where `valid` [batch, actions] is false.

    Args:
        batch_size: Samples in a batch, per rank.
        actions: Consecutive actions in a sample.
        lead: How many of them come before the observed step's own.
        max_padding: Leave out samples that reach further than this past their episode's last action.
    """

    batch_size: int
    actions: int = 1
    lead: int = 0
    max_padding: int = 0


Experience = Rollouts | Replay | Imitation
