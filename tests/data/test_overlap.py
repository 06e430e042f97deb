import os
import random
import signal
import sys
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache, partial

import cloudpickle
import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from rl_lightning import DQN, PPO, SAC, TD3, EnvDataModule, EnvError, NonFiniteError
from rl_lightning.data import overlap
from rl_lightning.data.training_collector import TrainingCollector
from rl_lightning.envs.layers import assign
from rl_lightning.envs.making import EnvRecipe, start_envs
from rl_lightning.envs.workers import WorkerPool, processes
from rl_lightning.envs.workers import pool as pool_module
from tests.support import quiet_trainer

# A worker that imported this module would import torch too.
cloudpickle.register_pickle_by_value(sys.modules[__name__])

pytestmark = pytest.mark.skipif(os.name != "posix", reason="env workers need POSIX")

NUM_ENVS, STEPS = 5, 12


class Uneven(gym.Env):
    """Its steps take random times, and its episodes random lengths. `tricks` go by the count of its steps."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,))

    def __init__(self, is_discrete=True):
        self.is_discrete, self.tricks, self.count, self.is_broken = is_discrete, {}, 0, False
        self.action_space = gym.spaces.Discrete(4) if is_discrete else gym.spaces.Box(-1, 1, (3,))
        # As some envs do, it fills one dict again and again.
        self.info = {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.is_broken:
            raise KeyError("reset")
        self.place, self.left = self.np_random.normal(size=3), int(self.np_random.integers(1, 7))
        return self.place, self.report(0.0)

    def step(self, action):
        self.count += 1
        self.place, self.left = np.sin(self.place + action), self.left - 1
        time.sleep(random.SystemRandom().choice([0, 0, 0, 0.002]))
        self.tricks.get(self.count, id)(self)
        is_over = not self.left
        return self.place, self.place[1], is_over and self.place[0] > 0, is_over, self.report(self.place[2])

    def report(self, height):
        self.info["height"] = height
        if self.is_discrete:
            self.info["action_mask"] = np.arange(4) != self.left % 4
        return self.info


def seed_of(env, episode):
    return NUM_ENVS * episode + env


def collector_of(envs, make_model=PPO, frame_stack=1, tricks=()):
    """The same every time. `tricks` are by env."""
    for name, value in {"count": 0, "is_broken": False}.items():
        envs.ask_all(assign, name, value)
    envs.apply(assign, {env: ("tricks", dict(tricks).get(env, {})) for env in range(NUM_ENVS)})
    collector = TrainingCollector(envs, seed_of, True, {"height": "sum"})
    collector.reset()
    torch.manual_seed(1)
    model = make_model(hidden_sizes=[8])
    model.build_for(replace(envs.spaces, masked="action_mask" in collector.observation, frame_stack=frame_stack))
    collector.attach(model.policy, ("state",) if "state" in model.policy.memory_shapes() else ())
    return collector


def outcome(collector, rounds=2):
    rows = [collector.collect(STEPS) for _ in range(rounds)]
    return as_plain([rows, collector.state_dict(), torch.get_rng_state()])


def as_plain(value):
    if isinstance(value, dict):
        return {name: as_plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_plain, value))
    return value.numpy() if isinstance(value, torch.Tensor) else value


def in_process(is_discrete=True):
    return start_envs(EnvRecipe(Uneven, {"is_discrete": is_discrete}), NUM_ENVS)


@pytest.fixture(autouse=True)
def any_env_is_slow(monkeypatch):
    monkeypatch.setattr(pool_module, "MIN_OVERLAPPED_SECONDS", 0)


@pytest.fixture
def overlapped(monkeypatch):
    """Gains an entry for each step that is collected with overlap."""
    steps, original = [], overlap.Overlap.step
    monkeypatch.setattr(overlap.Overlap, "step", lambda self: steps.append(self) or original(self))
    return steps


@pytest.fixture(scope="module")
def workers():
    """Three that share the discrete envs as 0, 1-2 and 3-4, or two for the continuous ones."""
    with ExitStack() as stack:

        @cache
        def pool_of(is_discrete):
            recipe = EnvRecipe(Uneven, {"is_discrete": is_discrete})
            return stack.enter_context(closing(WorkerPool(recipe, NUM_ENVS, 2 + is_discrete)))

        yield lambda is_discrete=True: pool_of(is_discrete)


def wait_for(path, _):
    deadline = time.monotonic() + 20
    while not path.exists():
        assert time.monotonic() < deadline, "the other worker never came"
        time.sleep(0.002)


def touching(path, then=id):
    return lambda env: (path.touch(), then(env))


def throw(_):
    raise KeyError("gear")


@pytest.mark.parametrize(
    ("is_discrete", "make_model", "frame_stack"),
    [
        (True, PPO, 1),
        (True, partial(PPO, recurrent=True, recurrent_size=4), 3),
        (True, DQN, 2),
        (False, PPO, 1),
        (False, partial(SAC, sde_period=3), 1),
        (False, partial(TD3, noise_type="ou"), 2),
    ],
    ids=["masked", "recurrent", "epsilon", "continuous", "held noise", "drifting noise"],
)
def test_rows_and_state_are_those_without_workers(workers, overlapped, is_discrete, make_model, frame_stack):
    expected = outcome(collector_of(in_process(is_discrete), make_model, frame_stack))
    np.testing.assert_equal(outcome(collector_of(workers(is_discrete), make_model, frame_stack)), expected)
    assert len(overlapped) == 2 * STEPS


def test_a_worker_finishes_the_round_while_another_is_in_its_first_step_and_goes_no_further(workers, tmp_path):
    tricks = {0: {1: partial(wait_for, tmp_path / "end")}, 4: {STEPS: touching(tmp_path / "end")}}
    make_model = partial(PPO, recurrent=True, recurrent_size=4)
    expected = outcome(collector_of(in_process(), make_model), 1)
    np.testing.assert_equal(outcome(collector_of(workers(), make_model, tricks=tricks), 1), expected)
    assert workers().call("count")[1] == [STEPS] * NUM_ENVS


def test_a_workers_lead_is_limited(workers, tmp_path, monkeypatch):
    def lag(env):
        wait_for(tmp_path / "third", env)
        time.sleep(0.05)
        assert not (tmp_path / "fourth").exists()

    monkeypatch.setattr(overlap, "MAX_LEAD", 3)
    tricks = {0: {1: lag}, 4: {3: touching(tmp_path / "third"), 4: touching(tmp_path / "fourth")}}
    expected = outcome(collector_of(in_process()), 1)
    np.testing.assert_equal(outcome(collector_of(workers(), tricks=tricks), 1), expected)


def test_only_slow_envs_overlap(workers, overlapped, monkeypatch):
    collector = collector_of(
        workers(),
    )
    monkeypatch.setattr(pool_module, "MIN_OVERLAPPED_SECONDS", 60)
    collector.collect(STEPS)
    assert not overlapped
    monkeypatch.setattr(pool_module, "MIN_OVERLAPPED_SECONDS", 1e-5)
    collector.collect(2)
    assert len(overlapped) == 2


def test_a_policy_that_mixes_its_rows_stays_in_lockstep(workers):
    def centred(envs):
        collector = collector_of(envs)
        layer = next(each for each in collector.policy.modules() if isinstance(each, torch.nn.Linear))
        layer.register_forward_hook(lambda _, __, output: 100 * (output - output.mean(0)))
        return outcome(collector, 1)

    np.testing.assert_equal(centred(workers(False)), centred(in_process(False)))


def test_an_env_with_state_of_its_own_is_saved_as_without_workers():
    recipe = EnvRecipe(lambda: gym.wrappers.NormalizeReward(Uneven()))
    with closing(WorkerPool(recipe, NUM_ENVS, 2)) as pool:
        np.testing.assert_equal(outcome(collector_of(pool)), outcome(collector_of(start_envs(recipe, NUM_ENVS))))


def check_failure(envs, tricks, error, message, step):
    """The second round fails in that step, and a resume is as if it had not begun."""
    whole = collector_of(in_process())
    whole.collect(STEPS)
    expected, _, generator = outcome(whole, 1)
    collector = collector_of(envs, tricks=tricks)
    collector.collect(STEPS)
    with pytest.raises(error, match=message):
        collector.collect(STEPS)
    assert step in (None, collector.steps_begun)
    state, saved_generator = collector.state_dict(), torch.get_rng_state()
    resumed = collector_of(in_process())
    assert resumed.load_state_dict(state) is None
    torch.set_rng_state(saved_generator)
    np.testing.assert_equal(outcome(resumed, 1)[::2], [expected, generator])


def far_ahead(trick, path):
    """Env 4 plays the trick in the second round's fifth step, while env 0 is in its first."""
    return {0: {STEPS + 1: partial(wait_for, path)}, 4: {STEPS + 5: touching(path, trick)}}


@pytest.mark.parametrize(
    ("trick", "error", "message", "step"),
    [
        (throw, EnvError, "^Env 4 raised KeyError: 'gear'", 5),
        (lambda env: env.place.put(0, np.nan), NonFiniteError, r"^Env 4: observation\[0\] is nan", 5),
        (lambda env: vars(env).update(left=0, is_broken=True), EnvError, "^Env 4 raised KeyError: 'reset'", 5),
        (lambda _: os.kill(os.getppid(), signal.SIGINT), KeyboardInterrupt, None, None),
    ],
    ids=["step", "nan", "reset", "ctrl-c"],
)
def test_a_failure_ahead_takes_the_round_back(workers, tmp_path, trick, error, message, step):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        check_failure(workers(), far_ahead(trick, tmp_path / "there"), error, message, step)
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("step", [3, 5])
def test_the_earliest_steps_lowest_env_is_blamed_whichever_fails_first(workers, tmp_path, step):
    tricks = far_ahead(throw, tmp_path / "there")
    tricks[0][STEPS + step] = throw
    check_failure(workers(), tricks, EnvError, "^Env 0 raised", step)


@pytest.mark.parametrize(
    ("trick", "message"),
    [
        (lambda _: os._exit(3), "^Env 4 ended its worker with exit code 3"),
        (lambda _: time.sleep(600), "^Env 4 gave no"),
    ],
    ids=["exit", "hang"],
)
def test_a_worker_that_is_lost_ahead_is_blamed_for_its_own_step(tmp_path, monkeypatch, trick, message):
    monkeypatch.setattr(processes, "CLOSE_SECONDS", 0.1)
    tricks = far_ahead(trick, tmp_path / "there")
    # Longer than the wait after which the workers are checked on.
    tricks[0][STEPS + 2] = lambda _: time.sleep(0.3)
    with closing(WorkerPool(EnvRecipe(Uneven), NUM_ENVS, 2, timeout=1)) as pool:
        check_failure(pool, tricks, EnvError, message, 5)


def test_a_run_that_fails_again_goes_on_as_without_workers(workers):
    def after_two_failures(envs):
        failed = collector_of(envs, tricks={4: {5: throw}})
        with pytest.raises(EnvError):
            failed.collect(STEPS)
        state, resumed = failed.state_dict(), collector_of(envs, tricks={4: {5: throw}})
        resumed.load_state_dict(state)
        with pytest.warns(UserWarning, match="It has failed before"):
            return outcome(resumed)

    np.testing.assert_equal(after_two_failures(workers()), after_two_failures(in_process()))


def train(num_workers, fails_at=None, ckpt_path=None):
    def make():
        env = Uneven()
        env.tricks = {fails_at: throw}
        return env

    L.seed_everything(3, verbose=False)
    model = PPO(rollout_steps=8, batch_size=16, epochs=2, recurrent=True, sequence_length=4, hidden_sizes=[8])
    data = EnvDataModule(make, num_envs=4, num_env_workers=num_workers, total_steps=128, frame_stack=2, val_every=0)
    saver = ModelCheckpoint(f"run-{num_workers}", "saved", every_n_train_steps=32, enable_version_counter=False)
    quiet_trainer(callbacks=[saver], enable_checkpointing=True).fit(model, data, ckpt_path=ckpt_path)
    return model.state_dict()


def test_an_overlapped_run_that_fails_resumes_to_the_weights_of_one_without_workers(overlapped):
    with pytest.raises(EnvError, match=r"^Env 0 raised KeyError: 'gear' \(at step 84\)"):
        train(2, fails_at=21)
    resumed, expected = train(3, ckpt_path="run-2/saved.ckpt"), train(0)
    assert len(overlapped) == 21 + 16
    np.testing.assert_equal(as_plain(resumed), as_plain(expected))
