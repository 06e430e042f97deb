"""How often a run on a tensor env waits for its device. Meta tensors stand in for a GPU's, under a real Trainer."""

import sys
from functools import partial

import pytest
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rl_lightning import EnvDataModule, transfers
from rl_lightning.optim.update import Update
from tests.simulators import IsaacLab
from tests.support import quiet_trainer, small

aten = torch.ops.aten


class Meta(CPUAccelerator):
    def setup_device(self, device):
        pass


class Traffic(TorchDispatchMode):
    """Notes what would make a GPU's host wait, and how many bytes go each way. Whatever is read is all ones."""

    def __init__(self):
        super().__init__()
        self.rounds, self.pinned = [], []
        self.next_round()

    def next_round(self, *_):
        self.rounds.append({"waits": [], "read": 0, "sent": 0})

    def pin(self, tensor):
        self.pinned.append(tensor.clone())
        return self.pinned[-1]

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, now = kwargs or {}, self.rounds[-1]
        if function.overloadpacket in (aten.to, aten.item, aten.is_nonzero):
            # In inference mode, these arrive whole.
            with self:
                return function.decompose(*args, **kwargs)
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        on_device, target = any(each.is_meta for each in tensors), str(kwargs.get("device"))
        if on_device and (
            function is aten._local_scalar_dense.default or (function is aten._to_copy.default and target == "cpu")
        ):
            now["waits"].append(f"read by {function}")
            now["read"] += args[0].nbytes
            return torch.ones(args[0].shape, dtype=args[0].dtype) if target == "cpu" else 1
        if function is aten._to_copy.default and target == "meta" and not on_device:
            now["sent"] += args[0].nbytes
            if not (kwargs.get("non_blocking") and any(args[0] is each for each in self.pinned[-1:])):
                now["waits"].append("a plain copy")
        elif on_device and (function is aten.lift_fresh.default or any(each.is_cpu and each.ndim for each in tensors)):
            now["waits"].append(f"a copy inside {function}")
        # It has no meta kernel.
        return None if function.overloadpacket is aten._fused_adam_ else function(*args, **kwargs)


def traffic_of(name, monkeypatch, arguments=None, **data):
    traffic, num_envs = Traffic(), 8
    monkeypatch.setattr(transfers, "PINNING_DEVICES", {"meta"})
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: traffic.pin(tensor))
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda _: None)
    monkeypatch.setattr("rl_lightning.randomness.torch_state", lambda _: {"cpu": torch.get_rng_state()})
    monkeypatch.setattr("rl_lightning.data.buffers.table.DeviceTable.view", lambda *_: {})
    monkeypatch.setattr(IsaacLab, "running", None)
    model = small(name, compile=False, **arguments or {})
    each = num_envs * getattr(model, "rollout_steps", 1)
    trainer = quiet_trainer(
        accelerator=Meta(),
        strategy=SingleDeviceStrategy("meta"),
        log_every_n_steps=10**9,
        callbacks=[LambdaCallback(on_train_batch_end=traffic.next_round)],
    )
    with traffic:
        trainer.fit(
            model,
            EnvDataModule(
                partial(IsaacLab, device="meta"), num_envs=num_envs, total_steps=6 * each, val_every=0, **data
            ),
        )
    assert all(update._gradient.is_meta for update in model.updates.values())
    # The first round makes the optimiser's state, and the last is logged.
    return traffic.rounds[2:-2], each


@pytest.mark.parametrize(
    ("name", "arguments", "data"),
    [
        ("ppo", {"rollout_steps": 3, "batch_size": 24, "epochs": 1, "random_first_lengths": True}, {}),
        (
            "ppo",
            {"rollout_steps": 2, "recurrent": True, "epochs": 1},
            {"frame_stack": 2, "normalize_observations": True},
        ),
        ("a2c", {"rollout_steps": 2}, {"normalize_rewards": True}),
        ("ppo", {"rollout_steps": 1, "epochs": 1, "adaptive_kl": 0.01, "clip_gradients_apart": True}, {}),
        ("td3", {"warmup_steps": 0, "replay_ratio": 0.125}, {}),
        ("xqc", {"warmup_steps": 0, "replay_ratio": 0.125}, {}),
        ("sac", {"warmup_steps": 0, "replay_ratio": 0.125}, {}),
    ],
)
def test_a_whole_round_waits_once(name, arguments, data, monkeypatch):
    rounds, steps = traffic_of(name, monkeypatch, arguments=arguments, **data)
    assert [len(each["waits"]) for each in rounds] == [1, 1, 1], rounds
    # A reward and two flags for each step, and the moments of four values.
    assert all(each["read"] <= 7 * steps + 2 * 4 * 4 for each in rounds)


def test_the_count_sees_a_wait_in_an_update(monkeypatch):
    step = Update.step
    monkeypatch.setattr(Update, "step", lambda self: (step(self), self._gradient.sum().item()))
    rounds, _ = traffic_of("a2c", monkeypatch, arguments={"rollout_steps": 1})
    assert [len(each["waits"]) for each in rounds] == [2, 2, 2]
