import diffusers
import pytest
import torch

from rl_lightning.objectives.denoising import NoiseSchedule

THEIR_NAMES = {"noise": "epsilon", "velocity": "v_prediction", "sample": "sample"}


def scheduler(kind, prediction):
    settings = {"beta_schedule": "squaredcos_cap_v2", "timestep_spacing": "trailing"}
    return kind(100, prediction_type=THEIR_NAMES[prediction], **settings)


@pytest.mark.parametrize("prediction", THEIR_NAMES)
def test_corruption_is_that_of_diffusers(prediction):
    clean, theirs = torch.rand(300, 4, 2), scheduler(diffusers.DDPMScheduler, prediction)
    torch.manual_seed(1)
    noisy, level, target = NoiseSchedule(100, prediction).corrupt(clean)
    torch.manual_seed(1)
    _, _, noise = NoiseSchedule(100, "noise").corrupt(clean)
    expected = {"noise": noise, "sample": clean, "velocity": theirs.get_velocity(clean, noise, level)}[prediction]
    torch.testing.assert_close((noisy, target), (theirs.add_noise(clean, noise, level), expected))
    assert (level.min(), level.max()) == (0, 99)


@pytest.mark.parametrize("prediction", THEIR_NAMES)
@pytest.mark.parametrize(("sampler", "steps"), [("ddpm", 100), ("ddpm", 20), ("ddim", 10)])
def test_sampling_is_that_of_diffusers(prediction, sampler, steps):
    def network(values, level):
        return torch.sin(values + level.view(-1, 1, 1) / 30)

    torch.manual_seed(0)
    found = NoiseSchedule(100, prediction).sample(
        network, lambda: torch.randn(3, 4, 2), lambda values: values.clamp(-1, 1), sampler, steps
    )
    torch.manual_seed(0)
    theirs = scheduler(diffusers.DDPMScheduler if sampler == "ddpm" else diffusers.DDIMScheduler, prediction)
    theirs.set_timesteps(steps)
    values, options = torch.randn(3, 4, 2), {"use_clipped_model_output": True} if sampler == "ddim" else {}
    for level in theirs.timesteps:
        values = theirs.step(network(values, level), level, values, **options).prev_sample
    torch.testing.assert_close(found, values, atol=2e-4, rtol=0)
