"""However a recording ends, its whole episodes are a dataset."""

import resource
import signal
from functools import partial
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
from minari.dataset._storages.hdf5_storage import HDF5Storage

from rl_lightning import ConfigError, EnvDataModule, EnvError, collect, make_policy
from rl_lightning.cli import main


class Arm(gym.Env):
    """Episodes of three steps. It raises as it is reset for the fourth, or else in that one's second step."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, fails_in=None, width=1):
        self.observation_space, self.fails_in, self.episodes = gym.spaces.Box(0, 3, (width,)), fails_in, 0

    def reset(self, *, seed=None, options=None):
        self.time, self.episodes = 0, self.episodes + 1
        return self.observe("reset"), {}

    def step(self, action):
        self.time += 1
        return self.observe(f"step {self.time}"), 1.0, self.time == 3, False, {}

    def observe(self, place):
        if (self.episodes, place) == (4, self.fails_in):
            raise OSError("a cable is loose")
        return np.full(self.observation_space.shape, self.time, np.float32)

    def scripted_action(self):
        return 1


def kept():
    episodes = list(minari.MinariDataset(Path("shown/data").resolve()))
    assert all(episode.observations[:, 0].tolist() == [0, 1, 2, 3] for episode in episodes)
    return len(episodes)


@pytest.mark.parametrize("place", ["reset", "step 2"])
def test_an_envs_error(place):
    with pytest.raises(EnvError, match=r"cable is loose.* shown holds the 3 episodes"):
        collect(EnvDataModule(partial(Arm, place)), "scripted", "shown", 10)
    assert kept() == 3
    assert len(collect(EnvDataModule(partial(Arm, place)), "scripted", "enough", 3)) == 3


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_while_an_episode_is_written(number, monkeypatch, capsys, request):
    request.addfinalizer(partial(signal.signal, number, signal.signal(number, signal.SIG_DFL)))
    update = HDF5Storage.update_metadata

    def signalled(storage, metadata):
        if metadata.get("total_episodes") == 2:
            signal.raise_signal(number)
        update(storage, metadata)

    monkeypatch.setattr(HDF5Storage, "update_metadata", signalled)
    with pytest.raises(SystemExit) as stop:
        main(["collect", "--data.env", f"{__name__}:Arm", "--scripted", "--output", "shown"])
    assert (stop.value.code, kept(), signal.getsignal(number)) == (128 + number, 2, signal.SIG_DFL)
    assert capsys.readouterr().err == f"Stopped by {number.name}. shown holds the 2 episodes that were whole.\n"


@pytest.mark.parametrize(("width", "limit"), [(1, 150_000), (30_000, 3_000_000)])
def test_a_full_disk(width, limit):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        with pytest.raises(ConfigError, match=r"^Cannot write to shown: File too large.*$") as failure:
            collect(EnvDataModule(partial(Arm, width=width)), "scripted", "shown")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert kept() > 2
    assert f"holds the {kept()} episodes" in str(failure.value)


def test_a_vector_envs_restarts_are_not_recorded():
    data = EnvDataModule("CartPole-v1", native_vector=True, num_envs=2)
    returns = collect(data, make_policy("ppo", "CartPole-v1"), "shown", 5)
    episodes = list(minari.MinariDataset(Path("shown/data").resolve()))
    assert [len(episode) for episode in episodes] == returns
    assert [np.abs(episode.observations[0]).max() <= 0.05 for episode in episodes] == [True] * 5
