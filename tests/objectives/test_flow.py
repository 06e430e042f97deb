import pytest
import torch

from rl_lightning.objectives.flow import Flow

NOISE = torch.tensor([[[-3.0], [0.5]], [[1.0], [2.0]]])


def sample(slope, steps, clip=lambda values: values):
    return Flow().sample(lambda values, level: slope(values, level.view(-1, 1, 1) / 100), lambda: NOISE, clip, steps)


@pytest.mark.parametrize("steps", [1, 2, 4, 10])
def test_a_constant_action_comes_back_exactly_and_only_the_result_is_clipped(steps):
    clipped = []
    found = sample(lambda x, t: (x - 0.3) / t, steps, lambda values: clipped.append(values) or values.clamp(max=0.25))
    torch.testing.assert_close((clipped, found), ([torch.full_like(NOISE, 0.3)], torch.full_like(NOISE, 0.25)))


@pytest.mark.parametrize(("steps", "factor"), [(1, 0), (2, 0.5), (4, 0.72), (10, 0.879)])
def test_few_steps_shrink_a_gaussian(steps, factor):
    found = sample(lambda x, t: x * (2 * t - 1) / (t**2 + (1 - t) ** 2), steps)
    torch.testing.assert_close(found / NOISE, torch.full_like(NOISE, factor), atol=5e-4, rtol=0)


def test_corruption_goes_straight_to_noise_at_times_that_favour_it():
    clean = torch.full((20_000, 1, 1), 5.0)
    noisy, level, slope = Flow().corrupt(clean)
    time, noise = level.view(-1, 1, 1) / 100, slope + clean
    torch.testing.assert_close(noisy, (1 - time) * clean + time * noise)
    assert (noise.mean(), noise.std(), time.mean()) == pytest.approx((0, 1, 0.6), abs=0.02)
    assert 0.001 <= time.min() < time.max() <= 1
