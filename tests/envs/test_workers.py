import ctypes
import enum
import gc
import io
import os
import random
import signal
import subprocess
import sys
import textwrap
import threading
import time
import warnings
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import cloudpickle
import gymnasium as gym
import lightning as L
import numpy as np
import psutil
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from rl_lightning import A2C, PPO, ConfigError, EnvDataModule, EnvError, NonFiniteError
from rl_lightning.data.training_collector import TrainingCollector
from rl_lightning.envs.layers import assign
from rl_lightning.envs.making import EnvRecipe, start_envs
from rl_lightning.envs.workers import WorkerPool, processes

# As in a notebook. A worker that imported this module would import torch too.
cloudpickle.register_pickle_by_value(sys.modules[__name__])

pytestmark = pytest.mark.skipif(os.name != "posix", reason="env workers need POSIX")


class Walk(gym.Env):
    """Has nested observations, masks, infos, state of its own and episodes of uneven length."""

    observation_space = gym.spaces.Dict(
        place=gym.spaces.Box(-np.inf, np.inf, (2,)),
        view=gym.spaces.Box(0, 255, (4, 4, 3), np.uint8),
        parity=gym.spaces.Discrete(2, start=5),
        note=gym.spaces.Text(4),
    )
    action_space = gym.spaces.Discrete(3)

    def __init__(self):
        self.wind, self.visits = np.zeros(2), np.zeros(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.left = self.np_random.normal(size=2), int(self.np_random.integers(2, 9))
        return self.observe(), {"action_mask": [1, 1, self.left % 2]}

    def step(self, action):
        self.visits[action] += 1
        self.place, self.left = self.place + self.wind + self.visits[action], self.left - 1
        info = {"action_mask": [1, 1, self.left % 2], "left": self.left}
        return self.observe(), self.place.sum(), not self.left and action == 0, not self.left, info

    def observe(self):
        view = self.np_random.integers(256, size=(4, 4, 3))
        return {"place": self.place, "view": view, "parity": 5 + self.left % 2, "note": "hi"}

    def state_dict(self):
        return {"visits": self.visits}

    def load_state_dict(self, state):
        self.visits = state["visits"]


class Puppet(gym.Env):
    """Action 1 runs `trick(env)`. A dict that this returns is the info."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, trick=None):
        self.trick, self.value = trick, 0.0

    def reset(self, *, seed=None, options=None):
        return [self.value], {}

    def step(self, action):
        info = self.trick(self) if action else None
        return [self.value], 0.0, False, False, info if isinstance(info, dict) else {}

    def run(self, function):
        return function()


class Mood(enum.Enum):
    CALM = 1

    def is_at_home(self):
        return "pytestmark" in globals()


class PickyError(Exception):
    """Pickles, but cannot be unpickled."""

    def __init__(self, part, code):
        super().__init__(f"{part} failed with {code}")


def throw(error):
    raise error


def hang_holding_the_gil(_):
    while True:
        ctypes.PyDLL(None).sleep(600)


def puppets(trick=None, num_envs=4, num_workers=2, **options):
    pool = WorkerPool(EnvRecipe(lambda: Puppet(trick)), num_envs, num_workers, **options)
    pool.reset(range(num_envs))
    return pool


def only(*indices, of=4):
    return np.isin(np.arange(of), indices).astype(np.float32)[:, None]


def play(envs, steps, start=0):
    """Everything that comes back, uncopied. Some envs idle on every third step."""
    results = []
    for moment in range(start, start + steps):
        rng = np.random.default_rng(moment)
        active = None if moment % 3 else rng.random(envs.num_envs) < 0.6
        step = envs.step(rng.integers(2, size=(envs.num_envs, 1)).astype(np.float32), active)
        results.append(tuple(step))
        if ended := np.flatnonzero(step.terminated | step.truncated).tolist()[::-1]:
            results.append(envs.restart(ended, [100 * moment + index for index in ended]))
    return results


def through_a_checkpoint(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


def survivors(children, seconds=5):
    def alive():
        found = []
        for child in children:
            with suppress(psutil.NoSuchProcess):
                if child.status() != psutil.STATUS_ZOMBIE:
                    found.append(child)
        return found

    deadline = time.monotonic() + seconds
    while alive() and time.monotonic() < deadline:
        time.sleep(0.02)
    return alive()


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


@pytest.fixture(scope="module")
def pool():
    """Shared by the tests that kill no worker."""
    with closing(puppets()) as shared:
        yield shared


def walks(num_workers):
    arguments = {"drop": ["note"]}
    if num_workers:
        return closing(WorkerPool(EnvRecipe(Walk), 5, num_workers, **arguments))
    return closing(start_envs(EnvRecipe(Walk), 5, **arguments))


@pytest.mark.parametrize("num_workers", [1, 2, 3])
def test_results_are_those_of_envs_in_this_process(num_workers):
    def results(envs):
        first = envs.reset([7, 8, 9, 10, 11]), play(envs, 10)
        envs.ask_all(assign, "wind", np.array([0.5, -2]))
        return first, play(envs, 10, start=10), envs.call("visits"), envs.spaces.describe()

    with walks(0) as group, walks(num_workers) as pool:
        expected = results(group)
        np.testing.assert_equal(results(pool), expected)
    assert not expected[0][0]["action_mask"].all()


@pytest.mark.parametrize(("saved_with", "resumed_with"), [(2, 3), (0, 2), (2, 0)])
def test_a_checkpoint_resumes_with_another_number_of_workers(saved_with, resumed_with):
    with walks(saved_with) as old_envs, walks(resumed_with) as new_envs:
        old, new = (TrainingCollector(envs, lambda env, n: 5 * n + env, True) for envs in (old_envs, new_envs))
        for collector in (old, new):
            collector.reset()
            model = A2C(hidden_sizes=[8])
            model.build_for(replace(old_envs.spaces, masked=True))
            collector.attach(model.policy)
        old.collect(6, random=True)
        old.journal.set_attr("wind", np.array([0.5, -2]))
        old.collect(2, random=True)
        assert new.load_state_dict(through_a_checkpoint(old.state_dict())) is None
        through_a_checkpoint(new.state_dict())
        np.testing.assert_equal(play(new_envs, 10, start=8), play(old_envs, 10, start=8))
        if resumed_with:
            new_envs.ask_all(assign, "observe", lambda: {"torch", "lightning"} & set(sys.modules))
            assert new_envs.call("observe")[1] == [set()] * 5


def test_infos_arrive_even_with_entries_that_cannot_be_pickled(pool):
    pool.ask_all(assign, "trick", lambda _: {"score": 0.7, "inner": {"lock": threading.Lock(), "hits": 2}})
    info = {"score": 0.7, "inner": {"lock": "<unpicklable lock>", "hits": 2}}
    assert pool.step(only(3)).infos == [{}, {}, {}, info]
    pool.ask_all(assign, "trick", lambda _: {"score": 0.7, "error": PickyError("arm", 3)})
    assert pool.step(only(0)).infos == [{"score": 0.7, "error": "<unpicklable PickyError>"}, {}, {}, {}]
    assert pool.step(only()).infos == [{}] * 4


def test_numbers_in_infos_keep_their_types_and_values(pool):
    numbers = [np.float32(0.1), np.float64(0.1), np.float64(-np.inf), np.int32(-3), np.int64(2**62 + 1), 0.1, 1j]
    pool.ask_all(assign, "trick", lambda _: {"numbers": numbers})
    assert list(map(repr, pool.step(only(1)).infos[1]["numbers"])) == list(map(repr, numbers))


def test_a_notebook_class_comes_back_as_itself_and_unharmed(pool):
    pool.ask_all(assign, "trick", lambda _: {"mood": Mood.CALM})
    assert pool.step(only(2)).infos[2]["mood"] is Mood.CALM
    assert Mood.CALM.is_at_home()


def test_large_values_pass_both_ways(pool):
    large = np.random.default_rng(0).random(500_000)
    np.testing.assert_equal(pool.call("run", lambda: large)[1], [large] * 4)


def test_an_exception_names_the_first_env_and_keeps_its_traceback(pool):
    pool.ask_all(assign, "trick", lambda _: throw(KeyError("gear")))
    for failing, first in [((3,), 3), ((1, 2), 1)]:
        with pytest.raises(EnvError) as caught:
            pool.step(only(*failing))
        assert str(caught.value) == f"Env {first} raised KeyError: 'gear'"
        assert isinstance(caught.value.__cause__, KeyError)
        assert "in throw" in caught.value.__cause__.__notes__[0]
    # The second worker's error is still unread, and must not be taken for this answer.
    assert pool.call("value")[1] == [0.0] * 4


def test_an_exception_that_cannot_be_unpickled_still_arrives(pool):
    pool.ask_all(assign, "trick", lambda _: throw(PickyError("arm", 3)))
    with pytest.raises(EnvError, match=r"^Env 2 raised PickyError: arm failed with 3\n"):
        pool.step(only(2))


def test_our_own_errors_keep_their_class_and_message(pool):
    pool.ask_all(assign, "trick", lambda env: setattr(env, "value", np.nan))
    with pytest.raises(NonFiniteError) as caught:
        pool.step(only(3))
    pool.ask_all(assign, "value", 0.0)
    assert str(caught.value) == "Env 3: observation[0] is nan"
    with pytest.raises(ConfigError, match="Did you mean 'trick'"):
        pool.ask_all(assign, "trik", 1)


def test_values_that_cannot_cross_are_refused_and_the_pool_goes_on(pool):
    with pytest.raises(ConfigError, match=r"cannot be sent to the env workers.*lock"):
        pool.ask_all(assign, "value", threading.Lock())
    with pytest.raises(ConfigError, match=r"cannot be sent from an env worker.*lock"):
        pool.call("run", lambda: threading.Lock())
    assert pool.call("value")[1] == [0.0] * 4


def test_warnings_reach_the_parent(pool):
    pool.ask_all(assign, "trick", lambda _: warnings.warn("worn belt", RuntimeWarning, stacklevel=1))
    with pytest.warns(RuntimeWarning, match="worn belt"):
        pool.step(only(3))


def test_a_step_that_ctrl_c_interrupts_leaves_the_pool_able_to_save(pool):
    pool.ask_all(assign, "trick", lambda _: (time.sleep(0.1), os.kill(os.getppid(), signal.SIGINT), time.sleep(0.1)))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            pool.step(only(0))
    finally:
        signal.signal(signal.SIGINT, previous)
    assert pool.call("value")[1] == [0.0] * 4


def test_a_scheduler_may_signal_the_workers_themselves(pool):
    pids = pool.call("run", os.getpid)[1]
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        os.kill(pids[0], number)
    assert pool.call("run", os.getpid)[1] == pids


def test_a_forked_child_does_not_end_the_workers(pool):
    if not (child := os.fork()):
        pool.close()
        os._exit(0)
    os.waitpid(child, 0)
    assert pool.call("value")[1] == [0.0] * 4


@pytest.mark.parametrize(
    ("trick", "message", "note"),
    [
        (lambda _: os._exit(3), "Env 3 ended its worker with exit code 3", None),
        (lambda _: os.kill(os.getpid(), signal.SIGKILL), "Env 3 lost its worker to SIGKILL, which may", None),
        (lambda _: ctypes.string_at(0), "Env 3 lost its worker to SIGSEGV", "in string_at"),
        (
            hang_holding_the_gil,
            "Env 3 gave no answer for 1 s. If it is only slow, raise --data.env_timeout",
            "in hang_holding_the_gil",
        ),
    ],
    ids=["exit", "killed", "segfault", "hang"],
)
def test_a_lost_worker_is_reported_with_the_env_and_the_cause(trick, message, note):
    with closing(puppets(trick, timeout=1)) as pool:
        start = time.monotonic()
        for request in (lambda: pool.step(only(3)), lambda: pool.call("value")):
            with pytest.raises(EnvError) as caught:
                request()
            assert str(caught.value).startswith(message)
            assert not str(caught.value).endswith(".")
            assert note is None or note in caught.value.__notes__[0]
        assert time.monotonic() - start < 5


def test_a_death_is_noticed_while_another_worker_is_still_busy(monkeypatch):
    monkeypatch.setattr(processes, "CLOSE_SECONDS", 0.1)
    with closing(puppets(timeout=30)) as pool:
        first = pool.call("run", os.getpid)[1][0]
        pool.ask_all(assign, "trick", lambda _: time.sleep(600) if os.getpid() == first else os._exit(0))
        with pytest.raises(EnvError, match=r"^Env 2 ended its worker with exit code 0$"):
            pool.step(only(0, 2))


def test_a_frozen_worker_cannot_block_a_large_request():
    with closing(puppets(num_workers=1, timeout=1)) as pool:
        os.kill(pool.call("run", os.getpid)[1][0], signal.SIGSTOP)
        with pytest.raises(EnvError, match=r"^Env 0 \(with envs up to 3\) gave no answer for 1 s"):
            pool.ask_all(assign, "value", np.zeros(1_000_000))


def test_the_timeout_is_per_env_call():
    with closing(puppets(lambda _: time.sleep(0.2), 12, 2, timeout=1)) as pool:
        assert pool.step(only(*range(12), of=12)).reward.shape == (12,)


def test_masks_from_one_worker_but_not_another_are_refused():
    class Fickle(Puppet):
        def reset(self, *, seed=None, options=None):
            return [0.0], {"action_mask": [1, 1]} if seed else {}

    with (
        closing(WorkerPool(EnvRecipe(Fickle), 2, 2)) as pool,
        pytest.raises(EnvError, match="Env 1: an action mask came with some"),
    ):
        pool.reset([0, 1])


@pytest.mark.parametrize(
    ("recipe", "options", "error", "message"),
    [
        (EnvRecipe("CartPol-v1"), {}, ConfigError, "There is no env 'CartPol-v1'. Did you mean 'CartPole-v1'"),
        (EnvRecipe(lambda: 1 / 0), {}, EnvError, "Making env 0 raised ZeroDivisionError"),
        (EnvRecipe(lambda: os._exit(2)), {}, EnvError, "Env 0 ended its worker with exit code 2"),
        (EnvRecipe(lambda: gym.make_vec("CartPole-v1", 2)), {}, ConfigError, "this is a vector env"),
        (EnvRecipe("CartPole-v1", native_vector=True), {}, ConfigError, "this is a vector env"),
        (EnvRecipe(Puppet, {"trick": threading.Lock()}), {}, ConfigError, "cannot be sent to a worker.*lock"),
        (EnvRecipe(Puppet), {"num_workers": 3}, ConfigError, "num_envs to at least 3"),
    ],
)
def test_what_cannot_work_is_refused(recipe, options, error, message):
    with pytest.raises(error, match=message):
        WorkerPool(recipe, **{"num_envs": 2, "num_workers": 1, **options})


def test_workers_get_their_own_devices_and_one_thread(monkeypatch):
    def seen(**options):
        names = "CUDA_VISIBLE_DEVICES", "MUJOCO_EGL_DEVICE_ID", "OMP_NUM_THREADS"
        with closing(puppets(num_envs=2, **options)) as pool:
            return pool.call("run", lambda: tuple(map(os.environ.get, names)))[1]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    monkeypatch.setenv("MUJOCO_EGL_DEVICE_ID", "2")
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert seen(num_workers=1) == [("2,3", "2", "2")] * 2
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert seen(visible_devices=["3", ""]) == [("3", "3", "1"), ("", None, "1")]


def test_envs_that_draw_from_global_generators_repeat_and_differ():
    class Careless(Puppet):
        def __init__(self):
            super().__init__(lambda _: {"draws": (self.layout, random.random(), np.random.random())})
            self.layout = np.random.random()

    def draws(seed):
        np.random.seed(seed)
        with closing(WorkerPool(EnvRecipe(Careless), 2, 2)) as pool:
            assert np.random.random() == np.random.RandomState(seed).random()
            pool.reset([10 * seed, 10 * seed + 1])
            return [draw for info in pool.step(only(0, 1, of=2)).infos for draw in info["draws"]]

    first = draws(1)
    assert draws(1) == first
    assert len({*first, *draws(2)}) == 12


def test_close_closes_every_env_and_can_be_repeated():
    class Tidy(Puppet):
        def close(self):
            Path(f"closed-{os.getpid()}-{id(self)}").touch()

    pool = WorkerPool(EnvRecipe(Tidy), 3, 2)
    pool.close()
    pool.close()
    assert len(list(Path().glob("closed-*"))) == 3
    with pytest.raises(EnvError, match="workers are closed"):
        pool.step(only(of=3))


def test_close_ends_an_env_that_will_not_close_and_the_program_it_started(monkeypatch):
    class Stubborn(Puppet):
        close = hang_holding_the_gil

    monkeypatch.setattr(processes, "CLOSE_SECONDS", 0.2)
    pool = WorkerPool(EnvRecipe(Stubborn), 1, 1)
    simulator = psutil.Process(*pool.call("run", lambda: subprocess.Popen(["sleep", "600"]).pid)[1])
    pool.close()
    assert not survivors([simulator])


def test_workers_outlive_the_thread_that_started_them_but_not_their_pool():
    pools = []
    thread = threading.Thread(target=lambda: pools.append(puppets(num_workers=1)))
    thread.start()
    thread.join()
    worker = psutil.Process(pools[0].call("run", os.getpid)[1][0])
    pools.clear()
    gc.collect()
    assert not worker.is_running()


class Fused(gym.Wrapper):
    """Kills its process in a step, if the file `fuse` exists."""

    def step(self, action):
        if Path("fuse").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)


class Curriculum(L.Callback):
    def __init__(self, light_fuse_at):
        self.light_fuse_at = light_fuse_at

    def on_train_batch_end(self, trainer, module, outputs, round, index):
        trainer.datamodule.set_attr("wind", np.full(2, round.end / 100))
        if round.end == self.light_fuse_at:
            Path("fuse").touch()


def train(num_workers, ckpt_path=None, light_fuse_at=None):
    """Six rounds of PPO, saved after every second one. Returns the weights and the validation's figures."""
    L.seed_everything(3, verbose=False)
    model = PPO(rollout_steps=8, batch_size=16, epochs=2, compile=False)
    data = EnvDataModule(
        lambda: Fused(Walk()),
        num_envs=4,
        num_env_workers=num_workers,
        total_steps=192,
        drop_observations=["note", "view"],
        val_every=192,
        val_episodes=2,
        info_metrics={"left": "sum"},
    )
    saver = ModelCheckpoint(f"run-{num_workers}", "saved", every_n_train_steps=64, enable_version_counter=False)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = L.Trainer(
        accelerator="cpu", num_sanity_val_steps=0, callbacks=[Curriculum(light_fuse_at), saver], **quiet
    )
    trainer.fit(model, data, ckpt_path=ckpt_path)
    figures = {name: trainer.callback_metrics[name] for name in ("val/return", "val/left")}
    return dict(model.named_parameters()), figures


@pytest.mark.parametrize("num_workers", [1, 2, 3])
def test_training_gives_the_same_weights_for_any_number_of_workers(num_workers):
    torch.testing.assert_close(train(num_workers), train(0), rtol=0, atol=0)


def test_a_run_whose_worker_died_resumes_exactly_from_its_last_checkpoint():
    with pytest.raises(EnvError, match=r"^Env 0 lost its worker to SIGKILL.* \(at step 100\)\."):
        train(1, light_fuse_at=96)
    Path("fuse").unlink()
    torch.testing.assert_close(train(2, ckpt_path="run-1/saved.ckpt"), train(0), rtol=0, atol=0)


PRELUDE = """
import ctypes, os, signal, subprocess, sys, time
import gymnasium as gym, numpy as np
from rl_lightning.envs.making import EnvRecipe
from rl_lightning.envs.workers import WorkerPool

class Mine(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 99, (1,)), gym.spaces.Discrete(2)

    def __init__(self, value=1):
        self.value = value

    def reset(self, *, seed=None, options=None):
        return np.array([self.value]), {}

    def step(self, action):
        subprocess.Popen(["sleep", "600"])
        print("hanging", flush=True)
        ctypes.PyDLL(None).sleep(600)
"""


@pytest.fixture
def script():
    """Starts a script with no `__main__` guard, in a process group of its own."""
    started = []

    def start(body):
        Path("script.py").write_text(PRELUDE + textwrap.dedent(body))
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        started.append(subprocess.Popen([sys.executable, "script.py"], text=True, process_group=0, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def test_a_script_runs_once_and_its_envs_ids_and_paths_carry_over(script):
    Path("lib").mkdir()
    Path("lib/reader.py").write_text("def read():\n    return int(open('value.txt').read())")
    Path("data").mkdir()
    Path("data/value.txt").write_text("5")
    process = script("""
        print("once")
        sys.path.append(os.path.abspath("lib"))
        os.chdir("data")
        from reader import read

        class Doubled(gym.ObservationWrapper):
            def observation(self, observation):
                return 2 * observation

        gym.register("Mine-v0", Mine, kwargs={"value": 3})
        gym.register("Unsendable-v0", Mine, kwargs={"value": sys.stdin.buffer.raw})
        for recipe in (
            EnvRecipe(lambda: Mine(read())),
            EnvRecipe("Mine-v0"),
            EnvRecipe("__main__:Mine", wrappers=["__main__.Doubled"]),
        ):
            pool = WorkerPool(recipe, 1, 1)
            print(pool.reset([0])["observation"].item())
    """)
    assert process.communicate(timeout=60) == ("once\n5.0\n3.0\n2.0\n", "")


def test_a_spawned_rank_can_send_the_envs_of_its_script(script):
    process = script("""
        import multiprocessing

        def rank():
            print(WorkerPool(EnvRecipe(Mine), 1, 1).call("value")[1])

        if __name__ == "__main__":
            multiprocessing.get_context("spawn").Process(target=rank).start()
    """)
    assert process.communicate(timeout=60) == ("[1]\n", "")


def test_signals_to_the_whole_group_leave_the_parent_time_to_save(script):
    process = script("""
        pool = WorkerPool(EnvRecipe(Mine), 2, 2)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: print("signalled"))
            os.killpg(0, number)
            print(pool.call("value")[1])
    """)
    assert process.communicate(timeout=60) == ("signalled\n[1, 1]\n" * 2, "")


def test_sigkill_leaves_no_process_file_or_warning(script):
    process = script("""
        pool = WorkerPool(EnvRecipe(Mine), 1, 1)
        pool.reset([0])
        if not os.fork():
            # Like a DataLoader's worker, it lives on for a while.
            sys.stdin.read()
            os._exit(0)
        pool.step(np.zeros((1, 1), np.float32))
    """)
    assert process.stdout.readline() == "hanging\n"
    parent = psutil.Process(process.pid)
    crew = [child for child in parent.children(recursive=True) if os.getpgid(child.pid) != process.pid]
    assert len(crew) == 3  # the guard, the worker and its simulator
    if psutil.LINUX:
        assert not [mapped for mapped in parent.memory_maps() if mapped.path.startswith("/dev/shm")]
    process.kill()
    assert not survivors(crew)
    assert process.communicate(timeout=10) == ("", "")
