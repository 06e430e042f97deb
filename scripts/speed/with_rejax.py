"""The works in rejax, which compiles its whole loop, and steps gymnax's rewrites of the envs inside it.

The networks, batches, epochs and updates are ours. These differences are built into it:

- It takes an episode that is cut short for one that has ended, and logs nothing.
- PPO always clips its values, and clips the actor's gradient and the critic's apart.
- DQN's loss is the squared error. SAC moves its actor first, and warms up on its policy's actions.
- It samples without replacement, by drawing a number for each of the buffer's places, full or not.
"""

from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import rejax
from flax.training.train_state import TrainState
from speed.stopwatch import write_returns
from speed.turns import end_turn
from speed.works import DQN_TARGET_UPDATE_STEPS, WARMUP_STEPS, Work

# In the others' buffer of 100,000, its sampling alone would take 1 ms, which is many times a small update.
MAX_CAPACITY = 10_000


def settings(work: Work) -> dict[str, Any]:
    widths = {"hidden_layer_sizes": [work.width] * 2}
    replay = {"batch_size": work.batch_size, "fill_buffer": WARMUP_STEPS}
    replay["buffer_size"] = min(work.total_steps, MAX_CAPACITY)
    own: dict[str, Any] = {
        "ppo": {
            "agent_kwargs": widths | {"activation": "tanh"},
            "num_steps": work.round_steps,
            "num_minibatches": work.steps_per_round // work.batch_size,
            "ent_coef": 0.0,
            # Its value loss is half of ours.
            "vf_coef": 1.0,
        },
        # Its widths are always 64, 64.
        "dqn": replay
        | {"agent_kwargs": {"activation": "relu"}, "ddqn": False}
        | {"target_update_freq": DQN_TARGET_UPDATE_STEPS, "polyak": 0.0},
        # Widths among its `agent_kwargs` would be overwritten.
        "sac": replay | widths | {"polyak": 0.995},
    }[work.algorithm]
    common = {"env": work.env, "num_envs": work.num_envs, "total_timesteps": work.total_steps}
    return common | own | {"learning_rate": work.lr, "num_epochs": work.updates}


def first_state(work: Work, algorithm: Any, key: Any) -> Any:
    """With our optimisers: its own clip each number of a gradient, where we scale it down to a norm."""
    optimizer = {
        "ppo": optax.chain(optax.clip_by_global_norm(0.5), optax.adam(work.lr, eps=1e-5)),
        "dqn": optax.chain(optax.clip_by_global_norm(10.0), optax.adam(work.lr)),
        "sac": optax.adam(work.lr),
    }[work.algorithm]
    state = algorithm.init_state(key)
    learners = {name: part for name, part in vars(state).items() if isinstance(part, TrainState)}
    state = state.replace(
        **{name: TrainState.create(apply_fn=(), params=part.params, tx=optimizer) for name, part in learners.items()}
    )
    # A weak type would make the second turn compile again.
    return jax.tree.map(lambda leaf: jnp.array(leaf, jnp.result_type(leaf)), state)


def train(work: Work, returns: Path, seed: int) -> None:
    collected = []

    class Watched(rejax.get_algo(work.algorithm)):
        """Shows what an iteration has collected, as it is traced."""

        def collect_trajectories(self, *arguments: Any) -> Any:
            collected.append(super().collect_trajectories(*arguments))
            return collected[-1]

        def collect_transitions(self, *arguments: Any, **keywords: Any) -> Any:
            collected.append(super().collect_transitions(*arguments, **keywords))
            return collected[-1]

    algorithm = Watched.create(**settings(work))

    def one_round(index: Any, carry: Any) -> Any:
        state, rewards, ends = carry
        state = algorithm.train_iteration(state)
        _, rows = collected.pop()
        return state, rewards.at[index].set(rows.reward), ends.at[index].set(rows.done)

    @partial(jax.jit, donate_argnums=0)
    def run_rounds(carry: Any, start: int, end: int) -> Any:
        """The inner loop of its own `train`, which evaluates between two of these."""
        return jax.lax.fori_loop(start, end, one_round, carry)

    shape = work.rounds, work.round_steps, work.num_envs
    state = jax.jit(partial(first_state, work, algorithm))(jax.random.PRNGKey(seed))
    carry = jax.block_until_ready((state, jnp.zeros(shape), jnp.zeros(shape, bool)))
    end_turn()
    for start, end in pairwise(work.marks):
        carry = jax.block_until_ready(run_rounds(carry, start, end))
        end_turn()
    rewards, ends = (np.reshape(each, (-1, work.num_envs)) for each in jax.device_get(carry[1:]))
    write_returns(returns, rewards, ends)
