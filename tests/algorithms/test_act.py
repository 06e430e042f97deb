import math
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rl_lightning import ACT, CheckpointError, ConfigError, Spaces, export_onnx, load_policy, make_policy
from rl_lightning.networks.transformer import LayerShape, Transformer
from tests.data.demonstrations.writing import write_zarr
from tests.probes import Strict
from tests.support import RECORDED, TRANSFORMER, fit, small

UNIT = spaces.Box(-1, 1, (1,))
ENSEMBLE = {"temporal_ensembling": True, "n_action_steps": None}


def built(observation=UNIT, action=UNIT, **arguments):
    model = small("act", **{"n_obs_steps": 1} | arguments)
    model.build_for(model.adapt_spaces(Spaces.of(observation, action)))
    return model.eval()


def batch(**columns):
    valid = torch.arange(4) < torch.tensor([[4], [2], [1]])
    return {"observation": torch.rand(3, 1), "action": torch.rand(3, 4, 1), "valid": valid} | columns


def echoing(decay):
    """Each of a chunk's three actions is the position that it was predicted at, as an offset of zero."""
    wide = spaces.Box(-10, 10, (1,))
    model = built(wide, wide, horizon=3, ensembling_decay=decay, action_origin="observation", **ENSEMBLE)
    model.network.forward = lambda seen: model.network.action_scaler(torch.zeros(len(seen["first"]), 3, 1))
    return model.policy


def test_the_ensemble_favours_the_oldest_prediction_and_a_reset_forgets():
    policy = echoing(math.log(2))
    assert [policy.act([place]).item() for place in range(4)] == pytest.approx([0, 1 / 3, 4 / 7, 11 / 7], abs=1e-5)
    policy.reset()
    assert policy.act([5]) == pytest.approx(5)


def test_each_env_has_its_own_ensemble():
    policy = echoing(0)
    policy.act_batch(np.array([[0], [0]]))
    assert policy.act_batch(np.array([[4], [4]]), first=[False, True]).ravel() == pytest.approx([2, 4])


def test_a_delayed_ensemble_lines_its_predictions_up_in_time():
    """Predictions are two steps apart, and the one from step t says t + i for step t + i."""
    wide = spaces.Box(-99, 99, (1,))
    model = built(wide, wide, horizon=6, action_origin="observation", **ENSEMBLE)
    model.network.forward = lambda _: model.network.action_scaler(torch.arange(6.0).view(1, 6, 1))
    policy = model.policy.delayed(2)
    assert [policy.act([step]).item() for step in range(9)] == pytest.approx(list(range(9)), abs=1e-4)


def test_the_divergence_is_summed_over_the_latent_and_weighted_by_ten():
    model = built(latent_size=32)
    model.posterior.head.weight.data.zero_()
    model.posterior.head.bias.data = torch.tensor([1.0, 0.0]).repeat_interleave(32)
    loss, metrics = model.loss(batch())
    assert (metrics["loss/kl"].item(), (loss - metrics["loss/action"]).item()) == pytest.approx((16, 160))


def test_padded_actions_change_neither_the_latent_nor_the_loss():
    model, plain = built(), batch()

    def outcome(changed):
        columns = plain | {"action": plain["action"] + 50 * changed[..., None]}
        torch.manual_seed(0)
        return model.posterior(columns["observation"], columns["action"], columns["valid"])[0], model.loss(columns)[0]

    usual, padded, real = map(outcome, (torch.zeros(3, 4), ~plain["valid"], plain["valid"]))
    torch.testing.assert_close(usual, padded)
    assert not any(map(torch.allclose, usual, real))


def test_the_held_out_loss_is_the_error_of_what_the_policy_does():
    model, columns = built(n_action_steps=4), batch()
    model.network.head[1].weight.data *= 0.1
    chunks = np.stack([model.policy.act_chunk(each.numpy()) for each in columns["observation"]])
    error = np.abs(chunks - columns["action"].numpy())[columns["valid"]].mean() / model.network.action_scaler.radius
    assert model.held_out_loss(columns).item() == pytest.approx(error.item())


def test_the_posterior_sees_the_robot_but_not_the_environment():
    model = built(spaces.Dict(agent_pos=UNIT, environment_state=UNIT))
    columns = batch()
    means = [model.posterior(torch.eye(3, 2)[[row] * 3], columns["action"], columns["valid"])[0] for row in range(3)]
    assert (torch.equal(means[0], means[2]), torch.equal(means[1], means[2])) == (False, True)


@pytest.mark.parametrize("is_decoder", [False, True])
def test_layers_are_torchs_own_but_for_positions_which_never_reach_a_value(is_decoder):
    ours = Transformer(1, LayerShape(8, 2, [16], "relu", 0), has_context=is_decoder)
    theirs = (torch.nn.TransformerDecoderLayer if is_decoder else torch.nn.TransformerEncoderLayer)(
        8, 2, 16, dropout=0, batch_first=True
    )
    (layer,) = ours.layers
    theirs.self_attn, theirs.linear1, theirs.linear2 = (
        layer.own.attention,
        layer.feed_forward[0][0],
        layer.feed_forward[2],
    )
    theirs.multihead_attn = layer.across and layer.across.attention
    tokens, context = torch.randn(2, 3, 5, 8)
    expected = theirs(tokens, context) if is_decoder else theirs(tokens)
    torch.testing.assert_close(ours(tokens, torch.zeros(5, 8), context=(context, context)), expected)
    run, positions = partial(ours, context=(context, context[:, :1].expand(-1, 5, -1))), torch.randn(5, 8)
    assert not torch.allclose(run(tokens, positions), run(tokens, 0 * positions), atol=1e-3)
    # Attention to values that are all alike gives the same, wherever it looks.
    alike = tokens[:, :1].expand(-1, 5, -1)
    torch.testing.assert_close(run(alike, positions), run(alike, 0 * positions))


def test_it_learns_a_chunk_that_starts_at_the_observation_in_raw_units():
    """The action at position p is p + 10, which is the next position."""
    positions = np.tile(1000 + 10.0 * np.arange(8), 3)[:, None]
    path = write_zarr(lengths=[8] * 3, state=positions, action=positions + 10)
    arguments = {"lr": 3e-3, "lr_schedule": "cosine", "batch_size": 32, "token_size": 32, "num_heads": 4, "dropout": 0}
    fit(small("act", **arguments), None, 150, demonstrations=path).save_checkpoint("model.ckpt")
    policy = load_policy("model.ckpt")
    assert [policy.act({"state": [1000 + 10 * t]}).item() for t in range(6)] == pytest.approx(
        [1010, 1020, 1030, 1040, 1050, 1060], abs=4
    )
    with pytest.raises(CheckpointError, match="learned with num_heads 4"):
        make_policy("act", ckpt_path="model.ckpt", num_heads=2)
    assert len(make_policy("act", ckpt_path="model.ckpt", **ENSEMBLE).act_chunk({"state": [1000]})) == 1


def test_statistics_are_of_all_the_windows_which_are_never_held_at_once():
    network, actions, seen = built().network, torch.linspace(-1, 0.5, 40).view(10, 4, 1) ** 3, []
    offsets = network._offsets
    network._offsets = lambda *given: seen.append(weakref.ref(made := offsets(*given))) or made

    def batches():
        for part in actions.split([1, 2, 3, 4]):
            assert not any(each() is not None for each in seen[:-1])
            yield {"observation": part[:, 0], "action": part}

    network.fit_scalers(batches())
    scaler, scaled = network.action_scaler, network.action_scaler(actions)
    assert (scaled.mean().item(), scaled.std(correction=0).item()) == pytest.approx((0, 1), abs=1e-6)
    torch.testing.assert_close((scaler.low[0], scaler.high[0]), (scaled.min(), scaled.max()))


def test_cameras_share_a_resnet_and_each_is_seen():
    image = spaces.Box(0, 255, (12, 16, 3), np.uint8)
    policy = built(spaces.Dict(left=image, right=image), n_obs_steps=2).policy
    policy.network.head[1].weight.data *= 0.1
    left, right = policy.network.cameras
    assert (left.backbone is right.backbone, len(policy.network.cell_positions)) == (True, 2 * 3 * 4)
    dark, bright = np.zeros((12, 16, 3), np.uint8), image.sample()
    pairs = (dark, dark), (bright, dark), (dark, bright)
    assert len({(policy.reset(), policy.act({"left": a, "right": b}).item()) for a, b in pairs}) == 3


def test_an_ensemble_of_two_cameras_trains_and_is_exported():
    data = {"demonstrations": RECORDED / "lerobot-v3.0-video", "image_size": [16, 16], "num_workers": 0}
    fit(small("act", **ENSEMBLE), None, 2, **data).save_checkpoint("model.ckpt")
    assert export_onnx(load_policy("model.ckpt"), "policy.onnx")["next_memory.votes"] == "float32[batch, 4, 1]"


def test_the_defaults_have_lerobots_layers():
    """An encoder layer has 4,333,184 weights, and a decoder layer one more attention of 1,051,648."""
    with torch.device("meta"):
        model = ACT()
        parts = (Transformer(4, model.layer_shape), Transformer(1, model.layer_shape, has_context=True))
    assert [sum(weight.numel() for weight in part.parameters()) for part in parts] == [4 * 4_333_184, 5_384_832]
    assert (model.n_action_steps, ACT(temporal_ensembling=True).n_action_steps) == (100, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_action_steps": 5}, "cannot exceed the horizon of 4"),
        ({"temporal_ensembling": True}, "Set n_action_steps to 1"),
        ({"ensembling_decay": 0.1}, "ensembling_decay would do nothing"),
        ({"posterior_layers": 0}, "latent_size would do nothing"),
        ({"num_heads": 3}, "multiple of num_heads"),
        ({"gamma": 0.9}, "ACT learns from no rewards"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ConfigError, match=message):
        make_policy("act", partial(Strict, UNIT), **TRANSFORMER | arguments)
