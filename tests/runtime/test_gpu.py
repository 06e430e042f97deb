"""The GPU path: what can be shown without one, and then what needs one."""

import re
import warnings
from pathlib import Path
from unittest.mock import patch

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from rl_lightning import (
    ALGORITHMS,
    ConfigError,
    Policy,
    PrioritizedReplayBuffer,
    ReservoirReplayBuffer,
    Resources,
    load_policy,
    make_trainer,
)
from rl_lightning.optim.compiling import CudaGraph
from rl_lightning.optim.update import Update
from rl_lightning.runtime import gpus
from rl_lightning.runtime.checkpoint import read_checkpoint
from tests.runtime.resume_cases import advance, cases
from tests.simulators import Reach
from tests.support import quiet_trainer, same_weights, small, small_data

QUIET = {"logger": False, "enable_progress_bar": False}


class Repeated:
    """A round that has already happened, whose stored columns are prepared again."""

    def __init__(self, round, stored, policy):
        self._batches = map(policy.prepare_batch, stored)
        self.start, self.end = round.start, round.end
        self.crosses, self.write_back = lambda _: True, round.write_back

    def __iter__(self):
        return self._batches


def learn_on_meta(name, buffer=None, **arguments):
    """Meta tensors have no values, so reading one raises, as does a tensor left on the CPU.

    That shows nothing about copies to the device. SGD stands in, since fused Adam refuses meta tensors.
    """
    model, rounds = small(name, **arguments), []
    model.learn = lambda round: rounds.append((round, list(round)))
    with patch.object(Policy, "prepare_batch", autospec=True, side_effect=Policy.prepare_batch) as prepare:
        quiet_trainer().fit(model, small_data(name, buffer=buffer))
    del model.learn
    model.to("meta")
    for loss_name, loss in model.losses().items():
        optimizer = torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad])
        model.updates[loss_name] = Update(loss_name, loss, optimizer, max_grad_norm=1.0)
    _, columns = prepare.call_args.args
    model.learn(Repeated(rounds[-1][0], [columns], model.policy))
    return model


@pytest.mark.parametrize("name", ALGORITHMS)
def test_learning_reads_nothing_back_from_the_device(name):
    # A reservoir takes none of DreamerV3's states back.
    model = learn_on_meta(name, ReservoirReplayBuffer() if name == "dreamerv3" else None)
    assert all(parameter.grad.is_meta for parameter in model.parameters() if parameter.requires_grad)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("ppo", {"target_kl": 0.1}), ("dqn", {"buffer": PrioritizedReplayBuffer()}), ("dreamerv3", {})],
)
def test_a_kl_limit_priorities_and_stored_states_are_the_exceptions(name, arguments):
    with pytest.raises((RuntimeError, ConfigError), match="meta tensor"):
        learn_on_meta(name, **arguments)


def test_a_replayed_graphs_outputs_outlive_the_next_replay():
    memory = torch.zeros(2)
    graph = CudaGraph(lambda batch: {"error": memory.copy_(batch["x"])}, plain=None)
    metrics = graph({"x": torch.ones(2)})
    graph({"x": torch.zeros(2)})
    assert metrics["error"].tolist() == [1, 1]


@pytest.mark.parametrize("good_calls", [1, 10])
def test_only_a_graph_that_fails_to_record_is_given_up(good_calls, caplog):
    calls = []

    def recorded(batch):
        calls.append(batch)
        if len(calls) > good_calls:
            raise RuntimeError("operation not permitted when stream is capturing")
        return {"is_plain": torch.tensor(0)}

    graph = CudaGraph(recorded, lambda batch: {"is_plain": torch.tensor(1)})
    assert not any(graph({})["is_plain"] for _ in range(good_calls))
    if good_calls == 1:
        assert all(graph({})["is_plain"] for _ in range(5))
        assert caplog.text.count("without a CUDA graph") == 1
    else:
        with pytest.raises(RuntimeError, match="capturing"):
            graph({})


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ALGORITHMS)
def test_bf16_computes_in_half_and_keeps_weights_in_full_precision(name, accelerator):
    weights = {}
    for precision in ("32-true", "bf16-mixed"):
        L.seed_everything(0, verbose=False)
        model = small(name)
        quiet_trainer(accelerator=accelerator, devices=1, precision=precision).fit(
            model, small_data(name, val_every=48)
        )
        weights[precision] = torch.nn.utils.parameters_to_vector(model.parameters())
    assert weights["bf16-mixed"].dtype == torch.float32
    assert 0 < (weights["bf16-mixed"] - weights["32-true"]).abs().mean() < 0.02


@pytest.mark.gpu
@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_run_moves_between_gpu_and_cpu(name):
    path = None
    for steps, num_gpus in ((80, 1), (160, 0), (240, 1)):
        trainer = make_trainer("run", resources=Resources(num_gpus), **QUIET)
        trainer.fit(model := small(name), small_data(name, total_steps=steps, frame_stack=2), ckpt_path=path)
        path = "run/last.ckpt"
        assert trainer.global_step == steps
        assert same_weights(read_checkpoint(path)["state_dict"], model.cpu())
    assert same_weights(load_policy(path), load_policy(path, device="cuda").cpu())


@pytest.mark.gpu
@pytest.mark.parametrize("name", ALGORITHMS)
def test_cuda_graphs_give_the_gradients_of_eager_code(name, monkeypatch, caplog):
    monkeypatch.setattr("torch._inductor.config.fallback_random", True)
    gradients = []
    for compiled in (False, True):
        L.seed_everything(0, verbose=False)
        # The weights barely move, or the optimisers would turn rounding errors into whole steps.
        model = small(name, compile=compiled, lr=1e-9)
        quiet_trainer(accelerator="cuda", devices=1).fit(model, small_data(name))
        gradients.append(torch.cat([update._gradient for update in model.updates.values()]))
    assert "cudagraph" not in caplog.text.lower().replace(" ", "")
    assert (gradients[0] - gradients[1]).norm() < 0.01 * gradients[0].norm()


@pytest.mark.gpu
def test_a_fraction_cannot_be_exceeded():
    fifth = torch.cuda.get_device_properties(0).total_memory // 5
    greedy = LambdaCallback(on_train_start=lambda *_: torch.empty(fifth, dtype=torch.uint8, device="cuda"))
    with pytest.raises(torch.OutOfMemoryError):
        make_trainer(resources=Resources(0.1), callbacks=greedy, **QUIET).fit(small("a2c"), small_data("a2c"))


def test_tf32_lasts_for_the_run_and_is_saved_with_it():
    seen = []
    note = LambdaCallback(on_train_start=lambda *_: seen.append(torch.backends.cuda.matmul.fp32_precision))
    trainer = make_trainer("run", resources=Resources(0, tf32=True), callbacks=note, **QUIET)
    trainer.fit(small("a2c"), small_data("a2c", total_steps=10))
    assert seen == ["tf32"]
    assert not torch.backends.cuda.matmul.allow_tf32
    assert "tf32: true" in Path("run/config.yaml").read_text()


EXACT = {"device": "H100", "tf32": False, "deterministic": True}


@pytest.mark.parametrize(
    ("before", "now", "doubt"),
    [
        (EXACT, EXACT, "^$"),
        (None, {"device": "cpu"}, "^$"),
        (EXACT, EXACT | {"tf32": True}, "tf32 was False, and is True"),
        (EXACT, {"device": "cpu"}, "device was H100, and is cpu"),
        (EXACT | {"deterministic": False}, EXACT, "deterministic was False"),
        (*[EXACT | {"deterministic": False}] * 2, "kernels vary"),
    ],
)
def test_a_resume_is_exact_or_says_why_not(before, now, doubt, monkeypatch, caplog):
    for path, steps, arithmetic in ((None, 10, before), ("run/last.ckpt", 20, now)):
        monkeypatch.setattr(gpus, "arithmetic", lambda _, arithmetic=arithmetic: arithmetic)
        make_trainer("run", **QUIET).fit(small("a2c"), small_data("a2c", total_steps=steps), ckpt_path=path)
    assert re.search(doubt, "".join(message for message in caplog.messages if "not exactly" in message))


@pytest.mark.gpu
@pytest.mark.parametrize("case", cases())
def test_a_deterministic_run_resumes_exactly_on_a_gpu(case, request, caplog):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    ends = {}
    for folder, steps in (("straight", -1), ("stopped", 45), ("stopped", -1)):
        last = advance(Path(folder), case, steps, "cuda", devices=1, deterministic=True)
        ends[folder] = read_checkpoint(last)["state_dict"]
    assert same_weights(*ends.values())
    assert "not exactly" not in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["ppo", "a2c", "sac"])
def test_a_tensor_env_on_the_gpu_waits_once_a_round(name):
    waits = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        watch = LambdaCallback(
            on_train_start=lambda *_: torch.cuda.set_sync_debug_mode("warn"),
            on_train_batch_end=lambda *_: waits.append(sum("synchroniz" in str(each.message) for each in caught)),
            teardown=lambda *_: torch.cuda.set_sync_debug_mode("default"),
        )
        data = small_data(name, env=Reach, env_kwargs={"device": "cuda"}, num_envs=8, total_steps=640)
        quiet_trainer(accelerator="cuda", devices=1, callbacks=watch, log_every_n_steps=10**9).fit(small(name), data)
    assert waits[-2] - waits[-5] == 3
