"""A replay in NumPy does what torch would have done."""

import copy
from functools import partial, wraps

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from gymnasium import spaces
from lightning.pytorch.callbacks import LambdaCallback
from threadpoolctl import threadpool_info, threadpool_limits
from torch import nn

from rl_lightning import PPO, SAC, ConfigError
from rl_lightning.algorithms.on_policy import OnPolicyAlgorithm
from rl_lightning.algorithms.schedules import Schedule
from rl_lightning.networks.distributions import Categoricals
from rl_lightning.networks.layers import EnsembleMLP
from rl_lightning.optim.stepping import Stepper
from rl_lightning.policies.actor import Actor
from rl_lightning.runtime import rounds
from rl_lightning.tracing import Traced, guard, products, traceable, traced
from rl_lightning.tracing.threads import on_one_thread
from tests.games.probes import Secrets, Unlike
from tests.probes import Masked, Recall, Strict, small_hunt
from tests.support import RECIPE, fit, quiet_trainer, same_weights, small, small_data

HYBRID = partial(
    Strict,
    spaces.Dict(where=spaces.Box(-5, 5, (2, 2)), mode=spaces.MultiDiscrete([2, 3])),
    spaces.Dict(kind=spaces.Discrete(3), amount=spaces.Box(0, 1, (2,))),
)
POINT = spaces.Box(-5, 5, (2,))
RELATIVE = {"relative": {"origin": "at", "action_limit": 1, "frame_differences": True}}
SCOUT = spaces.Dict(at=POINT, action_mask=spaces.MultiBinary(3))
UNLIKE = {"a": (spaces.Box(-1, 1, (5,)), POINT), "b": (POINT, spaces.Discrete(5))}
UNLIKE |= {"c0": (SCOUT, spaces.Discrete(3)), "c1": (SCOUT, spaces.Discrete(3))}
# The algorithm, its arguments, the data's, and how many kinds of function must be replayed.
CASES = {
    "ppo": ("ppo", {"entropy_coef": 0.1, "entropy_coef_schedule": "linear", "weight_decay": 0.1}, {}, 3),
    "wide": ("ppo", {"hidden_sizes": [256, 256]}, {}, 1),
    "a2c": ("a2c", {"normalize_advantages": True}, {"env": Masked}, 3),
    "continuous": ("ppo", {}, {"env": "Pendulum-v1", "normalize_observations": True, "frame_stack": 2}, 3),
    "hybrid": ("ppo", {"std_mode": "conditioned", "bound_mean": True, "activation": "relu"}, {"env": HYBRID}, 3),
    "recipe": ("ppo", RECIPE, {"env": HYBRID, "normalize_observations": "unclipped"}, 3),
    "recurrent": ("ppo", {"recurrent": True}, {"env": Recall}, 2),
    "team": ("ppo", {}, {"env": small_hunt}, 3),
    "central": ("ppo", {"central_critic": True}, {"env": small_hunt}, 3),
    "central-a2c": ("a2c", {"central_critic": True}, {"env": small_hunt}, 3),
    "game": ("ppo", {"recurrent": True, "reference_every": 2}, {"env": Secrets, "frame_stack": 2}, 2),
    "sides": ("ppo", {}, {"env": partial(Unlike, UNLIKE), "game": {"sides": list("abc")}, "total_steps": 32}, 3),
    "dqn": ("dqn", {"double": True, "dueling": True, "lr": 1e-2}, {"env": Masked}, 2),
    "sac": ("sac", {}, {}, 2),
    "settling": ("dqn", {"replay_ratio": 0.05}, {"total_steps": 400}, 2),
    "wide-sac": ("sac", {"hidden_sizes": [128, 128]}, {}, 2),
    "fixed-sac": ("sac", {"entropy_coef": 0.1, "n_step": 2}, {}, 2),
    "discrete-sac": ("sac", {}, {"env": Masked}, 2),
    "sde-sac": ("sac", {"sde_period": 3}, {}, 2),
    "sde-ppo": ("ppo", {"sde_period": 3}, {"env": "Pendulum-v1"}, 3),
    "td3": ("td3", {}, {}, 2),
    "ddpg": ("ddpg", {}, {}, 2),
    "tqc": ("tqc", {"n_step": 2}, {}, 2),
    "xqc": ("xqc", {}, {}, 2),
    "quantiles": ("dqn", {"num_quantiles": 3, "double": True, "dueling": True, "lr": 1e-2}, {"env": Masked}, 2),
    "bc": ("bc", {}, {}, 1),
    "iql": ("iql", {}, {}, 2),
    "unbounded-iql": ("iql", {}, {"env": partial(Strict, POINT, spaces.Box(-np.inf, np.inf, (2,)))}, 2),
    "relative": ("sac", {}, {"env": partial(Strict, spaces.Dict(at=POINT), POINT), "frame_stack": 2} | RELATIVE, 2),
    "qmix": ("qmix", {}, {}, 1),
    "encoder": ("dqn", {"encoder": nn.Sequential(nn.Identity(), nn.Flatten(), nn.Linear(4, 3), nn.Tanh())}, {}, 2),
}


@pytest.mark.parametrize("case", CASES)
def test_a_replayed_run_ends_where_one_in_torch_does(case, monkeypatch):
    name, model_arguments, data_arguments, kinds = CASES[case]
    record, replayed, weights = traced.record, set(), []

    def noting(function, *arguments):
        if replay := record(function, *arguments):
            replayed.add(getattr(function, "__name__", "acting"))
        return replay

    def doubting(watch):
        """What is taken on trust between two hooks must be true."""
        answer = is_replayable(watch)
        assert watch.guard.holds()
        return answer

    is_replayable = guard.Watch.is_replayable
    monkeypatch.setattr(guard.Watch, "is_replayable", doubting)
    for recorder in (noting, lambda *_: None):
        monkeypatch.setattr(traced, "record", recorder)
        L.seed_everything(0)
        quiet_trainer().fit(model := small(name, **model_arguments), small_data(name, **data_arguments))
        weights.append(model.state_dict())
    assert len(replayed) >= kinds
    torch.testing.assert_close(*weights, atol=2e-5, rtol=1e-4)


def test_every_traceable_module_is_in_a_run_that_is_compared_with_torch():
    seen = set()
    for name, model_arguments, data_arguments, _ in CASES.values():
        model = small(name, **model_arguments)
        quiet_trainer().fit(model, small_data(name, **data_arguments | {"total_steps": 0}))
        seen |= set(map(type, model.modules()))
    ours = {kind for kind in guard._REGISTRY if issubclass(kind, nn.Module) and "test" not in kind.__module__}
    assert ours - seen == set()


def test_an_empty_subclass_runs_in_torch_and_reproduces_its_parent():
    class Same(SAC):
        pass

    models = []
    for algorithm in (SAC, Same):
        L.seed_everything(0)
        fit(model := algorithm(hidden_sizes=[8], batch_size=8, warmup_steps=16, lr=1e-2), "Pendulum-v1", 40)
        models.append(model)
    assert list(map(is_replayed, models)) == [True, False]
    torch.testing.assert_close(*(model.state_dict() for model in models), atol=1e-4, rtol=0)


def is_replayed(module):
    return Traced(lambda inputs: inputs, module).replay({"x": torch.ones(1)}) is not None


def counted(method, calls):
    @wraps(method)
    def patch(*args, **kwargs):
        calls.append(None)
        return method(*args, **kwargs)

    return patch


# Where to patch, and how often a round of two updates on one env's 8 steps calls the method.
PATCHES = {
    "class": (lambda model: (Schedule, "forward"), 2),
    "base": (lambda model: (OnPolicyAlgorithm, "combined_loss"), 2),
    "inherited": (lambda model: (PPO, "unroll"), 2),
    "torch": (lambda model: (nn.Tanh, "forward"), 8 + 2 + 2 * 2),
    "helper": (lambda model: (Categoricals, "sample"), 8),
    "constructor": (lambda model: (Categoricals, "__init__"), 8 + 1 + 2),
    "instance": (lambda model: (model.policy, "decide"), 8),
    "layer": (lambda model: (model.policy.network.critic.head, "forward"), 1 + 2),
}


@pytest.mark.parametrize("step", [0, 8])
@pytest.mark.parametrize("place", PATCHES)
def test_a_patched_method_runs_at_every_call_from_then_on(place, step, monkeypatch):
    (find, per_round), calls = PATCHES[place], []

    def patch(trainer, model, *_):
        if trainer.global_step == step:
            owner, name = find(model)
            monkeypatch.setattr(owner, name, counted(getattr(owner, name), calls))

    callback = LambdaCallback(on_train_start=patch, on_train_batch_end=patch)
    fit(model := small("ppo"), "CartPole-v1", 32, callbacks=[callback])
    assert len(calls) == per_round * (32 - step) // 8
    monkeypatch.undo()
    assert is_replayed(model)


def test_a_base_that_was_patched_before_its_subclass_was_imported_is_not_replayed():
    base = type("Base", (nn.Module,), {"__module__": "library"})
    assert is_replayed(traceable(type("Kept", (base,), {}))())
    base = type("Base", (nn.Module,), {"__module__": "library", "forward": counted(nn.Identity.forward, [])})
    assert not is_replayed(traceable(type("Patched", (base,), {}))())


def test_what_libraries_leave_behind_is_no_patch(monkeypatch):
    layer = nn.Linear(1, 1)
    function = Traced(lambda inputs: inputs, layer)
    monkeypatch.setattr(nn.Module, "__init__", counted(nn.Module.__init__, []))
    monkeypatch.setattr(nn.Module, "smart_apply", lambda module: module, raising=False)
    layer.forward, layer.note = layer.forward, print
    for table in (np.zeros(2), np.ones(2)):
        monkeypatch.setattr(nn.Linear, "table", table, raising=False)
        assert function.replay({"x": torch.ones(1)})
    layer.forward = nn.Linear(1, 1).forward
    assert not function.replay({"x": torch.ones(1)})


def test_a_string_is_a_setting_and_an_equal_one_needs_no_new_recording():
    module, inputs = nn.Identity(), {"x": torch.ones(1)}
    module.phase = "early"
    function = Traced(lambda inputs: {"y": inputs["x"] * len(module.phase)}, module)
    first = function.replay(inputs)
    module.phase = "EARLY".lower()
    assert function.replay(inputs) is first is not None
    module.phase = "late"
    assert function(inputs)["y"] == 4


@pytest.mark.parametrize("name", ["ppo", "dqn", "sac"])
def test_a_run_records_each_update_once_and_its_model_can_be_copied(name, monkeypatch):
    recorded, record = [], traced.record
    monkeypatch.setattr(traced, "record", lambda *args: recorded.append(args[0]) or record(*args))
    quiet_trainer().fit(model := small(name), small_data(name, val_every=32))
    assert sum(getattr(each, "__name__", "") == "_differentiate" for each in recorded) == len(model.updates)
    assert same_weights(copy.deepcopy(model), model)


@pytest.mark.parametrize("is_test", [False, True])
@pytest.mark.parametrize("may_replay", [True, False])
def test_a_policy_that_may_not_be_replayed_acts_in_torch(may_replay, is_test):
    fit(model := small("dqn"), "CartPole-v1", 0)
    model.policy.may_replay, actor = may_replay, Actor(model.policy, 1)
    row = {"observation": np.zeros((1, 4), np.float32), "first": np.ones(1, bool)}
    with torch.inference_mode(is_test), actor:
        actor.decide(row, True, False)
        with torch.profiler.profile() as profiler:
            actor.decide(row, True, False)
    assert any(event.key == "aten::addmm" for event in profiler.key_averages()) != may_replay


@pytest.mark.parametrize("prefers_torch", [False, True])
@pytest.mark.parametrize("reduce", [torch.amin, torch.sum])
def test_a_large_ensembles_gradient_is_right_whether_or_not_rows_are_zero(reduce, prefers_torch, monkeypatch):
    def slope(inputs):
        x = inputs["x"].detach().requires_grad_()
        return {"slope": torch.autograd.grad(reduce(critics(x), 0).sum(), x)[0]}

    monkeypatch.setattr(products, "_PREFERS_TORCH", prefers_torch)
    torch.manual_seed(0)
    critics, inputs = EnsembleMLP(2, 4, [256, 256], "relu", 1), {"x": torch.randn(128, 4)}
    replayed = Traced(slope, critics)
    assert replayed.replay(inputs)
    inputs["x"] = torch.randn(128, 4)
    torch.testing.assert_close(replayed(inputs), slope(inputs))


@pytest.mark.filterwarnings("error")
def test_a_large_product_takes_any_array_and_keeps_its_dtype(monkeypatch):
    monkeypatch.setattr(products, "_PREFERS_TORCH", True)
    counts = np.arange(256, dtype=np.float32)
    read_only, reversed_rows = np.broadcast_to(counts, (256, 256)), np.eye(256, dtype=np.float32)[::-1]
    with torch.autocast("cpu"):
        result = products.specialize("mm", read_only, reversed_rows)(read_only, reversed_rows)
    np.testing.assert_array_equal(result, np.tile(counts[::-1], (256, 1)), strict=True)


def test_blas_has_one_thread_in_a_recording_or_replay_and_its_own_count_after():
    def counts(_=None):
        return [library["num_threads"] for library in threadpool_info() if "numpy" in library["filepath"]]

    with threadpool_limits(2, user_api="blas"):
        assert (on_one_thread(counts)(None), counts()) == ([1], [2])
        while_recording = []
        Traced(lambda inputs: while_recording.extend(counts()) or inputs, nn.Identity())({"x": torch.ones(1)})
        assert (while_recording, counts()) == ([1], [2])


def test_a_replay_follows_new_values_weights_layers_and_hooks():
    network = nn.Sequential(nn.Linear(1, 1))
    function = Traced(torch.no_grad()(lambda inputs: {"y": network(inputs["x"])}), network)
    changes = [
        lambda: None,
        lambda: network[0].bias.data.add_(1),
        lambda: setattr(network[0], "weight", nn.Parameter(torch.tensor([[-5.0]]))),
        lambda: setattr(network[0].bias, "data", torch.ones(1)),
        lambda: network.append(nn.Tanh()),
        lambda: network.register_forward_hook(lambda *_: torch.tensor([[len(changes)]])),
        lambda: changes.append(lambda: None) if len(changes) < 8 else None,
    ]
    for change in changes:
        change()
        torch.testing.assert_close(function({"x": torch.ones(1, 1)})["y"], network(torch.ones(1, 1)))


@pytest.mark.parametrize("kind", [list, np.float32, torch.tensor])
def test_a_setting_that_a_callback_changes_takes_effect(kind):
    class StopTheCritic(L.Callback):
        values = iter(kind([0.25, 0.0, 0.0]))

        def on_train_batch_end(self, trainer, model, *args):
            model.value_coef = next(self.values)
            self.gradient = model.policy.network.critic.head[0].bias.grad.item()

    fit(small("ppo"), "CartPole-v1", 24, callbacks=[callback := StopTheCritic()])
    assert callback.gradient == 0


def test_a_weight_that_a_callback_hooks_or_freezes_is_noticed():
    calls = []
    hook = LambdaCallback(on_train_start=lambda _, model: next(model.parameters()).register_hook(calls.append))
    fit(small("ppo"), "CartPole-v1", 16, callbacks=[hook])
    assert len(calls) == 4
    freeze = LambdaCallback(on_train_batch_end=lambda _, model, *rest: model.policy.network.actor.requires_grad_(False))
    with pytest.raises(ConfigError, match="frozen during the fit"):
        fit(small("ppo"), "CartPole-v1", 16, callbacks=[freeze])


def as_one_step_and_watched(monkeypatch, name, make):
    """The weights when all rounds share one `training_step`, and when a hook may come between any two updates."""
    monkeypatch.setattr(rounds, "_SHARED_SECONDS", 1e9)
    for callbacks in ([], [LambdaCallback(on_before_optimizer_step=lambda *_: None)]):
        L.seed_everything(0)
        model, data_arguments = make()
        quiet_trainer(callbacks=callbacks).fit(model, small_data(name, **data_arguments))
        yield model.state_dict()


def test_two_updates_that_share_an_encoder_each_step_it_by_their_own_gradient(monkeypatch):
    def make():
        shared = nn.Linear(3, 4)
        return small("sac", encoder=lambda: shared), {}

    assert same_weights(*as_one_step_and_watched(monkeypatch, "sac", make))


def test_a_setting_that_an_env_changes_applies_from_that_round_on(monkeypatch):
    def make():
        model, steps = small("dqn"), iter(range(1000))

        def pay(reward):
            model.gamma = 0.99 if next(steps) < 50 else 0.1
            return reward

        return model, {"env": lambda: gym.wrappers.TransformReward(gym.make("CartPole-v1"), pay)}

    assert same_weights(*as_one_step_and_watched(monkeypatch, "dqn", make))


def test_an_optimisers_own_hook_may_replace_the_gradients():
    def cancel(optimizer, *_):
        for weight in optimizer.param_groups[0]["params"]:
            seen.append(float(weight.grad.abs().sum()))
            weight.grad = torch.zeros_like(weight)

    seen = []
    hook = LambdaCallback(on_train_start=lambda trainer, _: trainer.optimizers[0].register_step_pre_hook(cancel))
    fit(small("ppo"), "CartPole-v1", 32, callbacks=[hook])
    assert len(seen) > 50
    assert all(seen)


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_a_users_code_gets_plain_dicts_of_tensors(name):
    model, seen = small(name), []
    model.transform_batch = lambda batch: seen.append(batch) or batch
    quiet_trainer().fit(model, small_data(name))
    assert {type(batch) for batch in seen} == {dict}
    assert {type(column) for batch in seen for column in batch.values()} == {torch.Tensor}


def test_a_recording_that_is_given_up_leaves_nothing_behind():
    fit(model := small("ppo", encoder=nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8))), "CartPole-v1", 16)
    assert model.policy.network.actor.encoder.custom[1].num_batches_tracked == 4


def test_shared_rounds_end_with_the_one_that_asks_to_stop():
    def stop(trainer, model, optimizer):
        trainer.should_stop = model.steps >= 104

    trainer = fit(small("dqn"), "CartPole-v1", 100_000, callbacks=[LambdaCallback(on_before_optimizer_step=stop)])
    assert trainer.global_step == 104


def test_a_users_own_module_runs_its_python_at_every_step():
    class Counting(nn.Linear):
        calls = 0

        def forward(self, inputs):
            Counting.calls += 1
            return super().forward(inputs)

    fit(model := small("dqn", encoder=Counting(4, 3)), "CartPole-v1", 0)
    before, actor = Counting.calls, Actor(model.policy, 1)
    with actor:
        for _ in range(5):
            actor.decide({"observation": np.zeros((1, 4), np.float32), "first": np.ones(1, bool)}, True, False)
    assert Counting.calls == before + 5


@pytest.mark.parametrize(
    "make",
    [
        partial(torch.optim.Adam, fused=True, weight_decay=0.1),
        partial(torch.optim.AdamW, fused=True, betas=(0.5, 0.6)),
        partial(torch.optim.RMSprop, eps=1e-5),
        partial(torch.optim.RMSprop, momentum=0.5),
    ],
)
def test_stepping_directly_is_the_optimisers_own_step(make):
    results = []
    for is_direct in (False, True):
        torch.manual_seed(0)
        optimizer = make(weights := [nn.Parameter(torch.randn(5, 3)), nn.Parameter(torch.randn(()))], lr=0.1)
        step = Stepper(optimizer) if is_direct else optimizer.step
        for count in range(6):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            optimizer.param_groups[0]["lr"] *= 0.9
            step()
            if count == 3:
                optimizer.load_state_dict(optimizer.state_dict())
            if count == 1:
                optimizer.state[weights[1]] |= {name: 2 * each for name, each in optimizer.state[weights[1]].items()}
        results.append((weights, optimizer.state_dict()["state"]))
    torch.testing.assert_close(*results)


def test_a_dead_units_averages_reach_zero_and_a_faint_ones_do_not():
    weight = nn.Parameter(torch.zeros(2))
    optimizer = torch.optim.Adam([weight], betas=(0.9, 0.9), fused=True)
    step = Stepper(optimizer)
    for count in range(1024):
        weight.grad = torch.tensor([float(count == 0), -1e-15])
        step()
    state = optimizer.state[weight]
    assert state["exp_avg"].tolist() == pytest.approx([0, -1e-15], rel=1e-4, abs=0)
    assert state["exp_avg_sq"].tolist() == pytest.approx([0, 1e-30], rel=1e-4, abs=0)


def test_rounds_share_a_batch_only_when_no_callback_listens_and_it_changes_nothing():
    class Listener(L.Callback):
        def on_train_batch_end(self, *args):
            pass

    trainers = []
    for callbacks in ([], [Listener()]):
        L.seed_everything(0)
        trainers.append(fit(small("dqn", replay_ratio=0.01), "CartPole-v1", 400, callbacks=callbacks))
    shared, apart = (trainer.fit_loop.epoch_loop.batch_progress.total.completed for trainer in trainers)
    assert shared < apart == 100
    assert same_weights(*(trainer.lightning_module for trainer in trainers))
