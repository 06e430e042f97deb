"""Each entry of the tracer's table gives torch's result, or leaves the function to torch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from rl_lightning.tracing import Traced, operations, products, shortcuts

aten = torch.ops.aten


def slope(function):
    def gradient(x, y):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(function(x, y), x, y)[0]

    return gradient


def places(x):
    return x.argmax(-1, keepdim=True)


def with_copy(x, y):
    return (x + 1).copy_(y)


OPERATORS = [getattr(aten, name) for name in ("add", "sub", "mul", "div", "lt", "le", "gt", "ge", "eq", "ne")]
# Functions of two [4, 4] tensors.
REPLAYED = [
    lambda x, y: [each.Tensor(x, y) for each in OPERATORS],
    lambda x, y: [each.Scalar(x, 0.3) for each in OPERATORS],
    lambda x, y: [each.Scalar(places(x), 2) for each in OPERATORS],
    lambda x, y: [x.exp(), x.expm1(), x.abs().log(), x.abs().sqrt(), x.tanh(), x.sigmoid(), x.relu(), -x, x**3, 2 - x],
    lambda x, y: [x.minimum(y), x.maximum(y), x.clamp(max=0.2), x.clamp(1, -1), x.clamp(min=y), x.clamp_min(0.5)],
    lambda x, y: [(x > 0) & (y > 0), (x > 0) | (y > 0), ~(x > 0), x.logical_and(y.relu()), (x > 1).any(0, True)],
    lambda x, y: [x.view(2, -1), aten._unsafe_view(x + 1, [-1]), x.t(), x[None].permute(2, 0, 1), x.transpose(-1, 0)],
    lambda x, y: [*x.split(3, -1), *x.unsafe_split(3, 1), *x.unbind(-1), x[:, -1], x[1::2, -3:-1], aten.alias(x)],
    lambda x, y: [x[:1].expand(3, -1), x[0].expand(2000, 4) + 1, x[:1].squeeze(0), x.squeeze(1), x.unsqueeze(-2)],
    lambda x, y: [x.sum(), x.sum(0, True), x.sum((-1, 0)), (x > 0).sum(1), x.mean(), x.mean(-1, True)],
    lambda x, y: [x.amax(0, True), x.amin((0, 1)), x.argmax(), x.argmax(0, True), torch.linalg.vector_norm(x)],
    lambda x, y: [x @ y, torch.addmm(x[0], x, y), x[None] @ y[None], torch.baddbmm(x, x[None, :, :1], y[None, :1])],
    lambda x, y: [torch.cat([x, y], -1), torch.stack([x, y], -1), torch.stack([x, y]), x.addcmul(x, y)],
    lambda x, y: [x.t().contiguous(), (5 * x).long(), x.double(), x.relu().bool(), with_copy(x, y), (x + 1).mul_(y)],
    lambda x, y: [x.gather(1, places(y)), x.scatter(-1, places(y), 7), x[places(y), torch.arange(2)]],
    lambda x, y: [x.scatter_add(1, places(y).expand(4, 4), y), x.masked_fill(y > 0, -1e9), torch.where(y > 0, x, 2)],
    lambda x, y: [*x.relu().sort(dim=0, stable=True), *x.sort(stable=True), x.log_softmax(0)],
    lambda x, y: [F.elu(x), F.softplus(x, 2, 0.5), F.huber_loss(x, y, reduction="none", delta=0.3)],
    lambda x, y: [torch.full_like(x > 0, 0.5, dtype=torch.float32), torch.ones_like(x, dtype=torch.int64)],
    lambda x, y: [torch.zeros_like(x, dtype=torch.bool), x.new_zeros(3, dtype=torch.float64)],
    lambda x, y: [torch.rand_like(x), torch.randn_like(x.t()), torch.randn_like(x[0], dtype=torch.float64)],
    slope(lambda x, y: x.log_softmax(0) + x.tanh() + x.relu() + F.elu(x) + x[1::2].sum(0)),
    slope(lambda x, y: F.softplus(x, 2, 0.5) + F.huber_loss(x, y, reduction="none", delta=0.3)),
]
IN_TORCH = {
    "descending": lambda x, y: x.sort(dim=0, descending=True, stable=True),
    "add alpha": lambda x, y: x.add(y, alpha=2),
    "sub alpha": lambda x, y: aten.sub.Scalar(x, 1, 2),
    "rsub alpha": lambda x, y: torch.rsub(x, 1, alpha=2),
    "addmm beta": lambda x, y: torch.addmm(x, x, y, beta=2),
    "baddbmm alpha": lambda x, y: torch.baddbmm(x, x[None], y[None], alpha=2),
    "addcmul value": lambda x, y: x.addcmul(x, y, value=2),
    "elu alpha": lambda x, y: F.elu(x, 2),
    "rounding": lambda x, y: x.div(y, rounding_mode="floor"),
    "sum dtype": lambda x, y: x.sum(0, keepdim=True, dtype=torch.int64),
    "mean dtype": lambda x, y: x.mean(dtype=torch.float64),
    "reduction": lambda x, y: F.huber_loss(x, y),
    "backward reduction": lambda x, y: aten.huber_loss_backward(y, x, y, 1, 1.0),
    "ord": lambda x, y: torch.linalg.vector_norm(x, 1),
    "norm dim": lambda x, y: torch.linalg.vector_norm(x, dim=0),
    "no dims": lambda x, y: x.amax(),
    "gather dim": lambda x, y: x.gather(0, places(y)),
    "scatter reduce": lambda x, y: x.scatter(1, places(y), 2, reduce="multiply"),
    "mask": lambda x, y: x[y > 0],
    "skipped axis": lambda x, y: x[:, places(y)],
    "bytes": lambda x, y: (x > 0).to(torch.uint8).exp(),
    "half": lambda x, y: x.half().sum(0),
    "bits": lambda x, y: x.view(torch.int32),
    "generator": lambda x, y: torch.rand_like(x, generator=torch.default_generator),
    "out": lambda x, y: torch.add(x, y, out=x + 1),
    "input in place": lambda x, y: x.add_(1),
    "view in place": lambda x, y: (x + 1).t_(),
    "constant in place": lambda x, y: torch.zeros_like(x).copy_(y),
    "under a view": lambda x, y: [(row := x[0] + 1).expand(4, 4), row.add_(1)],
}


def as_function(case):
    def function(inputs):
        results = case(inputs["x"], inputs["y"])
        return dict(enumerate([results] if isinstance(results, torch.Tensor) else results))

    return function


def draw(seed):
    torch.manual_seed(seed)
    return {"x": torch.randn(4, 4), "y": torch.randn(4, 4)}


def is_replayed(case, inputs):
    return Traced(as_function(case), nn.Identity()).replay(inputs) is not None


@pytest.mark.parametrize("case", REPLAYED, ids=range(len(REPLAYED)))
def test_a_replay_gives_torchs_results_on_other_data(case):
    replayed = Traced(function := as_function(case), nn.Identity())
    assert replayed.replay(draw(0))
    for seed in (1, 2):
        torch.testing.assert_close(results := replayed(draw(seed)), function(draw(seed)))
        for each in results.values():
            if 0 not in each.stride():
                each.fill_(1)  # The next call must not see this.


# Shapes and dtypes for which some operation takes a way of its own.
SHAPED = {
    "one row": lambda x, y: [torch.addmm(x[0], x[:1], y), torch.addmm(x[:1], x[:1], y), x[:1].sum(0), x[:, :1].mean(1)],
    "numbers": lambda x, y: [
        *(x.sum() / (y > 0).sum(), x / (y > 0).sum(), (x > 9).sum().clamp_min(1), x.sum().clamp_min(0.5)),
        *(x.sum().exp()[None], x.mean().expand(3), torch.stack([x.sum(), y.mean()]), x[0, 0].clone(), x.sum().long()),
    ],
    "a number in place": lambda x, y: [(total := x.sum())[None], total.mul_(2)],
    "axes": lambda x, y: [(z := x.view(2, 2, 2, 2)).sum(1), z.sum((0, 2)), z.mean((1, 2), True), x.t().sum(-1)],
    "whole numbers": lambda x, y: [places(x).sum(), places(x) * 0.5, places(x) ** 2, places(x).clamp(0.5, 2)],
    "doubles": lambda x, y: [x.double() * 0.1, x.double().sum(0), x.double().clamp(-0.1, 0.1), x.double() ** 1],
    "short rows": lambda x, y: slope(lambda x, y: x.log_softmax(-1))(*tiled(x, y, 16, 1)),
    "large": lambda x, y: slope(lambda x, y: x.tanh() + torch.addmm(y[0], x, y[:16]).relu())(*tiled(x, y, 1024, 4)),
    "repeats": lambda x, y: [x.exp() + 1, x.exp() + 2, x.exp() + 1, y.exp() + 1, x.exp() + 1.0, x.exp().add_(y) * 2],
    "repeats around a change": lambda x, y: [(z := x + 1).exp() + 1, z.mul_(2).sum(), z.exp() + 1],
    "repeated noise": lambda x, y: torch.randn_like(x) - torch.randn_like(x),
}


def tiled(x, y, rows, columns):
    return [torch.cat([each] * columns, 1).expand(rows, -1, -1).reshape(4 * rows, -1) for each in (x, y)]


@pytest.mark.parametrize("case", SHAPED)
def test_a_shortcut_gives_torchs_results_on_other_data(case, monkeypatch):
    monkeypatch.setattr(shortcuts, "HAS_SLOW_TANH", True)
    for module in (shortcuts, products):
        monkeypatch.setattr(module, "LARGE", 2**16)
    replayed = Traced(function := as_function(SHAPED[case]), nn.Identity())
    assert replayed.replay(draw(0))
    earlier = replayed(draw(1))
    for seed in (2, 3):
        torch.testing.assert_close(replayed(draw(seed)), function(draw(seed)), atol=1e-5, rtol=1e-3)
    torch.testing.assert_close(earlier, function(draw(1)), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("size", [0, 1e-30, 1e-7, 1e-4, 1, 1e20])
def test_no_size_of_value_decides_whether_a_large_tanh_is_replayed(size, monkeypatch):
    monkeypatch.setattr(shortcuts, "HAS_SLOW_TANH", True)
    torch.manual_seed(0)
    assert is_replayed(lambda x, y: x.tanh(), dict.fromkeys("xy", size * torch.randn(256, 64)))


def test_a_repeated_value_is_computed_once_but_no_two_results_share_memory(monkeypatch):
    calls = []
    monkeypatch.setitem(operations.OPERATIONS, "exp", lambda x: calls.append(x) or np.exp(x))
    replayed = Traced(as_function(lambda x, y: [x.exp().abs(), x.exp().abs()]), nn.Identity())
    replayed.replay(draw(0))
    calls.clear()
    first, second = replayed(draw(1)).values()
    assert len(calls) == 1
    assert first.zero_().sum() < second.sum()


def test_those_cases_cover_the_table(monkeypatch):
    seen, specialize = set(), shortcuts.specialize
    monkeypatch.setattr(shortcuts, "specialize", lambda name, *rest: seen.add(name) or specialize(name, *rest))
    assert all(is_replayed(case, draw(0)) for case in REPLAYED)
    assert operations.KNOWN - seen == operations.CONSTANTS | operations.IDENTITIES | set(operations.NOISE)


@pytest.mark.parametrize("case", IN_TORCH)
def test_what_an_entry_does_not_implement_stays_in_torch_even_if_the_values_agree(case):
    assert not is_replayed(IN_TORCH[case], {"x": torch.zeros(4, 4), "y": torch.zeros(4, 4)})


@pytest.mark.parametrize(
    ("name", "wrong", "case"),
    [
        ("exp", lambda x: 1.01 * np.exp(x), lambda x, y: x.exp()),
        ("exp", lambda x: np.nan * x, lambda x, y: x.exp()),
        ("mul.Tensor", np.add, lambda x, y: (x + 1).mul_(y)),
        ("argmax", lambda x, dim, keepdim: x.argmin(dim), lambda x, y: x.argmax(0)),
        ("unbind.int", lambda x, dim: list(x), lambda x, y: x.unbind(1)),
        ("sum", lambda x: x[1:].sum(), lambda x, y: places(x).add(1).sum()),
    ],
)
def test_a_recording_whose_values_are_not_torchs_is_dropped(name, wrong, case, monkeypatch):
    assert is_replayed(case, draw(0))
    monkeypatch.setitem(operations.OPERATIONS, name, wrong)
    assert not is_replayed(case, draw(0))


@pytest.mark.parametrize("odd", [0, 1e-30, -1e9, 1e20, 3e38, np.inf, -np.inf, np.nan])
def test_no_value_decides_whether_a_function_is_replayed(odd):
    for seed, share in enumerate((0.1, 0.5, 1)):
        inputs = {name: each.masked_fill(torch.rand(4, 4) < share, odd) for name, each in draw(seed).items()}
        assert [number for number, case in enumerate(REPLAYED) if not is_replayed(case, inputs)] == []


@pytest.mark.parametrize("spread", [0, 1])
def test_a_long_sum_whose_terms_cancel_is_replayed(spread):
    torch.manual_seed(0)
    half = 1e6 * (0.1 + spread * torch.rand(2**14, 2))
    inputs = {"x": torch.cat([half, -half]), "y": torch.ones(2, 2**15)}
    assert is_replayed(lambda x, y: [x.sum(), x.sum(0), x.sum(0, True), x.mean(0), y @ x, x.abs().sum(0)], inputs)
