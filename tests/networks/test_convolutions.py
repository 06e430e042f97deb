import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from rl_lightning.envs.spaces import Spaces
from rl_lightning.networks import vision
from rl_lightning.networks.convolutions import PixelConv, WinogradConv
from rl_lightning.networks.encoders import ObservationEncoder
from rl_lightning.policies.base import choose


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__.partition(".")[0])
        return function(*args, **kwargs or {})


def pixels(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def with_gradients(output, *inputs):
    weighing = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
    return output, *torch.autograd.grad((output * weighing).sum(), inputs)


def encoder_of(shape, **arguments):
    spaces = Spaces.of(gym.spaces.Box(0, 255, shape, np.uint8), gym.spaces.Discrete(2))
    return ObservationEncoder(spaces, image_features=8, **arguments)


def by_plain_layers(network, images):
    for layer in network:
        images = (
            F.conv2d(images, layer.weight, layer.bias, layer.stride) if isinstance(layer, nn.Conv2d) else layer(images)
        )
    return images


@pytest.mark.parametrize("plane", [(4, 4), (5, 6), (7, 8), (9, 9), (11, 10), (12, 14), (13, 4)])
def test_winograds_products_equal_the_convolution_and_round_no_worse(plane):
    layer, maps = WinogradConv(32, 33), torch.randn(32, 32, *plane).relu().requires_grad_()
    exact, precise = copy.deepcopy(layer).double(), maps.double()
    wanted = with_gradients(F.conv2d(precise, exact.weight, exact.bias), precise, *exact.parameters())
    with Operations() as seen:
        output = layer(maps)
    assert "convolution" not in seen.names
    for found, truth in zip(with_gradients(output, maps, *layer.parameters()), wanted, strict=True):
        assert (found - truth).norm() < 3e-6 * truth.norm()
    torch.testing.assert_close(with_gradients(exact(precise), precise, *exact.parameters()), wanted)


@pytest.mark.parametrize(
    "images",
    [
        pixels(3, 4, 20, 24),
        pixels(3, 1, 20, 24),
        pixels(3, 4, 20, 23),
        pixels(3, 20, 24, 3).movedim(-1, 1),
        pixels(1 + 2 * 4 * 20 * 24)[1:].view(2, 4, 20, 24),
    ],
    ids=["words", "one channel", "odd width", "channels last", "unaligned"],
)
@pytest.mark.parametrize(("kernel", "stride"), [(8, 4), (3, 2)])
def test_bytes_convolve_as_their_shares_of_255(images, kernel, stride):
    layer = PixelConv(images.shape[1], 5, kernel, stride).double()
    wanted = F.conv2d(images.double() / 255, layer.weight, layer.bias, stride)
    torch.testing.assert_close(*(with_gradients(each, *layer.parameters()) for each in (layer(images), wanted)))


@pytest.mark.parametrize(
    ("shape", "convolutions"), [((4, 44, 44), 6), ((44, 45, 3), 6), ((44, 44), 6), ((3, 12, 12), 4)]
)
def test_an_encoder_in_pieces_equals_plain_layers_to_the_second_derivative(shape, convolutions, monkeypatch):
    monkeypatch.setattr(vision, "_PIECE", 12 * np.prod(shape))
    encoder, seen = encoder_of(shape, channels=(8, 32, 32)).double(), pixels(3, 11, *shape)
    weights = list(encoder.parameters())

    def derivatives(features):
        first = torch.autograd.grad(features.square().sum(), weights, create_graph=True)
        return features, first, torch.autograd.grad(sum(each.square().sum() for each in first), weights)

    wanted = by_plain_layers(encoder.images["0"], encoder.inputs[0](seen).flatten(0, 1)).unflatten(0, (3, 11))
    with Operations() as operations:
        found = encoder({"observation": seen})
    assert operations.names.count("convolution") == convolutions
    assert "bmm" in operations.names
    torch.testing.assert_close(derivatives(found), derivatives(wanted))
    with torch.inference_mode():
        torch.testing.assert_close(encoder({"observation": seen}), wanted)


def test_an_update_keeps_no_floats_of_the_images():
    encoder, seen, kept = encoder_of((4, 52, 52), channels=(2,)), pixels(6, 4, 52, 52), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.nbytes) or tensor, lambda x: x):
        encoder({"observation": seen})
    assert max(kept) == seen.nbytes


def test_pixels_given_as_floats_get_a_gradient():
    encoder, seen = encoder_of((4, 52, 52)), pixels(2, 4, 52, 52)
    features = encoder({"observation": (floats := seen.float().requires_grad_())})
    torch.testing.assert_close(features, encoder({"observation": seen}))
    assert torch.autograd.grad(features.sum(), floats)[0].any()


def test_autocast_graphs_and_transforms_get_plain_layers():
    encoder, seen = encoder_of((4, 52, 52), channels=(4, 32, 32)), {"observation": pixels(32, 4, 52, 52)}
    with torch.autocast("cpu"), Operations() as operations:
        encoder(seen)
    assert operations.names.count("convolution") == 3
    graph = torch.export.export(encoder, (seen,)).module()
    assert [node.target for node in graph.graph.nodes].count(torch.ops.aten.conv2d.default) == 3
    torch.testing.assert_close(graph(seen), encoder(seen))
    torch.testing.assert_close(torch.compile(encoder, fullgraph=True, backend="eager")(seen), encoder(seen))
    weights = dict(encoder.named_parameters())
    found = torch.func.grad(lambda own: torch.func.functional_call(encoder, own, (seen,)).mean())(weights)
    torch.testing.assert_close(list(found.values()), torch.autograd.grad(encoder(seen).mean(), list(weights.values())))


def test_large_frames_are_chosen_as_where_would():
    flags, start, past = torch.tensor([True, False]).view(2, 1, 1, 1), pixels(2, 1, 84, 84), pixels(2, 3, 84, 84)
    torch.testing.assert_close(choose(flags, start, past), torch.where(flags, start, past))
