"""Pretrained text and image models. The default tests' are tiny and random, and lie in folders."""

import json
import shutil
import sys
from functools import partial
from pathlib import Path

import lightning as L
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from safetensors.torch import load_file, save_file

from rl_lightning import CheckpointError, ConfigError, export_onnx, load_policy, make_policy
from rl_lightning.envs.observations import entry_of
from rl_lightning.networks.backbones import TransformersBackbone, backbones_in
from rl_lightning.networks.encoders import PretrainedInput
from rl_lightning.networks.text import TextEncoder
from rl_lightning.runtime.checkpoint import KEY, read_checkpoint
from tests.data.demonstrations.writing import write_zarr
from tests.orders import Orders
from tests.probes import UNIT, Strict
from tests.runtime.two_ranks import results
from tests.support import SMALL, quiet_trainer, same_weights, small, small_data

WORDS = ["[UNK]", "go", "left", "right", "please", "now"]
SCALE = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.5, 0.6, 0.7]}
ATTENTION = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
PATCHES = ATTENTION | {"patch_size": 7, "image_size": 14}
STAGES = {"hidden_sizes": [4, 6], "depths": [1, 1]}
# As they are published: some with a head, and some beside a model of text.
IMAGE_MODELS = {
    "ResNetForImageClassification": STAGES | {"embedding_size": 4, "layer_type": "basic"},
    "Dinov2Model": PATCHES | {"drop_path_rate": 0.5},
    "Dinov2WithRegistersModel": PATCHES,
    "DINOv3ViTModel": PATCHES | {"hidden_size": 16},
    "ViTForImageClassification": PATCHES,
    "ConvNextForImageClassification": STAGES | {"num_stages": 2},
    "ConvNextV2Model": STAGES | {"num_stages": 2},
    "CLIPModel": {"vision_config": PATCHES, "text_config": ATTENTION},
    "SiglipModel": {"vision_config": PATCHES, "text_config": ATTENTION},
}
PICTURE = spaces.Box(0, 255, (16, 16, 3), np.uint8)
ORDERS = partial(Orders, ["go left", "go right"])


def publish(name, folder, **settings):
    """Saves a random model, with statistics that are not the defaults, and returns it."""
    import transformers

    kind = getattr(transformers, name)
    model = kind(kind.config_class(**settings)).eval()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.running_mean.normal_(0, 0.1), layer.running_var.uniform_(0.5, 2)
    model.save_pretrained(folder)
    Path(folder, "preprocessor_config.json").write_text(json.dumps(SCALE))
    return model


def text_model(name="BertModel", folder="words", **settings):
    from tokenizers import Tokenizer, models, pre_tokenizers

    model = publish(name, folder, vocab_size=len(WORDS), max_position_embeddings=10, **settings or ATTENTION)
    tokenizer = Tokenizer(models.WordLevel({word: place for place, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.enable_padding(length=8)
    tokenizer.save(f"{folder}/tokenizer.json")
    return model


@pytest.fixture
def resnet():
    return publish(name := "ResNetForImageClassification", "eyes", **IMAGE_MODELS[name]).resnet


def train(name, env=None, ckpt_path=None, trainer=None, data=None, **arguments):
    L.seed_everything(0, verbose=False)
    env = env or partial(Strict, PICTURE, spaces.Discrete(2) if SMALL[name][2] == "CartPole-v1" else UNIT)
    data, trainer = {"total_steps": 32} | (data or {}), trainer or quiet_trainer()
    arguments |= {"encoder_size": 256} if name.startswith("tdmpc") else {}
    if name in ("diffusion", "act", "bc", "iql"):
        frames = np.random.default_rng(0).integers(256, size=(14, 16, 16, 3), dtype=np.uint8)
        path = write_zarr(observation=frames, reward=np.ones(14))
        data |= {"demonstrations": path, "num_workers": 0, "total_steps": 32 if name == "iql" else 4}
    trainer.fit(small(name, **arguments), small_data(name, env=env, **data), ckpt_path=ckpt_path)
    trainer.save_checkpoint("model.ckpt")
    return trainer.lightning_module


def stem(backbone):
    return next(backbone.parameters())


def count_calls(monkeypatch, kind, method):
    calls, own = [], getattr(kind, method)
    monkeypatch.setattr(kind, method, lambda self, given: calls.append(given) or own(self, given))
    return calls


# Text.


@pytest.mark.parametrize("name", ["BertModel", "MPNetModel", "RobertaModel", "XLMRobertaModel", "DistilBertModel"])
def test_a_texts_vector_keeps_the_angles_of_the_models_mean_token(name):
    model = text_model(name, **{"dim": 8, "n_layers": 1, "n_heads": 2, "hidden_dim": 8} if "Dis" in name else {})
    encoder = TextEncoder.fetch("words")
    means = [model(torch.tensor([ids]))[0][0].mean(0) for ids in ([1, 2], [4, 1, 3])]
    cosine = encoder("go left") @ encoder("please go right") / 16
    assert cosine == pytest.approx(torch.cosine_similarity(*means, 0).item(), abs=1e-4)
    assert not np.allclose(encoder("go " * 30 + "left"), encoder("go " * 30 + "right"))


def test_a_text_encoder_runs_once_for_each_text_and_travels_with_the_checkpoint(monkeypatch):
    text_model()
    calls = count_calls(monkeypatch, TextEncoder, "__call__")
    whole = train("dqn", ORDERS, text_encoder="words", data={"total_steps": 48})
    assert sorted(calls) == ["go left", "go right"]
    train("dqn", ORDERS, trainer=quiet_trainer(max_steps=32), text_encoder="words", data={"total_steps": 48})
    shutil.rmtree("words")
    assert same_weights(whole, train("dqn", ORDERS, "model.ckpt", text_encoder="words", data={"total_steps": 48}))
    policy = load_policy("model.ckpt")
    assert [policy.texts.taken_for(f"go\t{side}") for side in ("left", "right")] == ["go left", "go right"]
    values = [policy.action_values_of({"order": order, "x": [0]}) for order in ("go\tright", "go right", "go left")]
    assert values[0].tolist() == values[1].tolist() != values[2].tolist()
    with pytest.raises(CheckpointError, match="learned with text_encoder words"):
        make_policy("dqn", ckpt_path="model.ckpt", text_encoder="other")


def test_a_damaged_text_encoder_is_noticed():
    text_model()
    train("dqn", ORDERS, text_encoder="words", data={"total_steps": 0})
    checkpoint = read_checkpoint("model.ckpt")
    next(iter(checkpoint[KEY]["texts"]["encoder"]["weights"].values())).add_(1)
    torch.save(checkpoint, "damaged.ckpt")
    with pytest.raises(CheckpointError, match="text encoder is damaged"):
        load_policy("damaged.ckpt")


# Images.


@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_a_backbone_gives_the_published_models_map_in_its_own_scale(name):
    model = publish(name, "eyes", **IMAGE_MODELS[name])
    policy = make_policy("dqn", partial(Strict, PICTURE, spaces.Discrete(2)), pretrained="eyes")
    (backbone,), images = backbones_in(policy), torch.rand(2, 3, 14, 14)
    mean, std = (torch.tensor(each).view(3, 1, 1) for each in SCALE.values())
    body = model.base_model if "Classification" in name else getattr(model, "vision_model", model)
    wanted = body((images - mean) / std).last_hidden_state
    wanted = wanted if wanted.ndim == 4 else wanted[:, -4:].mT.unflatten(2, (2, 2))
    torch.testing.assert_close(backbone.train()(images), wanted, atol=1e-4, rtol=1e-4)
    assert backbone(torch.rand(1, 3, 20, 34)).shape[2:] in ((3, 5), (2, 4))


def test_each_grey_or_stacked_frame_is_encoded_as_a_picture_of_its_own(resnet):
    (backbone,) = backbones_in(make_policy("ppo", partial(Strict, PICTURE), pretrained="eyes"))
    grey = torch.randint(256, (2, 3, 16, 16), dtype=torch.uint8)
    wanted = torch.cat([backbone(grey[:, [frame] * 3] / 255) for frame in range(3)], 1)
    reader = PretrainedInput(entry_of((), spaces.Box(0, 255, (16, 16), np.uint8)), 3, backbone)
    torch.testing.assert_close(reader(grey), wanted)
    torch.testing.assert_close(reader(reader.precomputed(grey)), wanted)


@pytest.mark.parametrize("name", [name for name in SMALL if name not in ("dreamerv3", "distillation", "qmix", "wqmix")])
def test_every_algorithm_holds_a_frozen_backbone_once_and_needs_no_source_again(resnet, name):
    model = train(name, pretrained="eyes", pretrained_lr_scale=0)
    shutil.rmtree("eyes")
    (backbone,), (loaded,) = backbones_in(model), backbones_in(load_policy("model.ckpt"))
    assert torch.equal(stem(backbone), stem(resnet))
    assert same_weights(backbone, loaded)
    saved = read_checkpoint("model.ckpt")["state_dict"]
    assert len({saved[name].data_ptr() for name in saved if name.endswith("embedder.convolution.weight")}) == 1


def test_a_frozen_backbone_sees_a_batch_once_and_teaches_as_if_each_network_ran_it(resnet, monkeypatch):
    calls = count_calls(monkeypatch, TransformersBackbone, "encode")
    model = train("sac", pretrained="eyes")
    assert [len(images) for images in calls if len(images) > 2] == [16 * 2] * model.updates["critic"].steps_taken
    monkeypatch.setitem(SMALL, "own", (type("Own", (type(model),), {}), *SMALL["sac"][1:]))
    torch.testing.assert_close(train("own", pretrained="eyes").state_dict(), model.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["ppo", "tdmpc2", "diffusion"])
def test_a_lower_rate_follows_the_schedule_and_resumes_exactly_with_the_statistics_fixed(resnet, name):
    arguments = {"pretrained": "eyes", "pretrained_lr_scale": 0.1, "lr_schedule": "linear", "data": {"total_steps": 48}}
    half = train(name, trainer=quiet_trainer(max_steps=2 if name == "diffusion" else 32), **arguments)
    groups = next(iter(half.updates.values())).optimizer.param_groups
    (lower,) = [group for group in groups if "lr_scale" in group]
    assert {*lower["params"]} == {*backbones_in(half)[0].parameters()}
    assert 0 < lower["lr"] < lower["initial_lr"]
    assert any(lower["lr"] == pytest.approx(0.1 * group["lr"]) for group in groups)
    resumed = train(name, ckpt_path="model.ckpt", **arguments)
    assert same_weights(resumed, train(name, **arguments))
    backbone = backbones_in(resumed)[0]
    assert 0 < (stem(backbone) - stem(resnet)).abs().max() < 1e-3
    assert torch.equal(next(backbone.model.buffers()), next(resnet.buffers()))


@pytest.mark.parametrize(("name", "shares"), [("act", [1, 0.1]), ("ppo", [1])])
def test_imitators_tune_a_model_slowly_by_default_and_the_others_freeze_it(resnet, name, shares):
    model = train(name, pretrained="eyes")
    assert [group["initial_lr"] / model.lr for group in model.updates["total"].optimizer.param_groups] == pytest.approx(
        shares
    )
    assert torch.equal(stem(backbones_in(model)[0]), stem(resnet)) == (name == "ppo")


@pytest.mark.parametrize("share", [0, 0.1])
def test_the_critics_that_a_checkpoint_lacks_start_from_its_backbone(resnet, share):
    arguments = {"pretrained": "eyes", "pretrained_lr_scale": share, "hidden_sizes": [8], "activation": "relu"}
    (cloned,) = backbones_in(train("bc", **arguments))
    (model := small("iql", **arguments)).load_weights("model.ckpt")
    assert all(same_weights(cloned, *backbones_in(part)) for part in (model.critic, model.target))


def test_ranks_tune_a_backbone_alike(resnet):
    arguments = {"pretrained": "eyes", "pretrained_lr_scale": 0.1, "data": {"total_steps": 64}}
    assert same_weights(*results(lambda rank: train("sac", trainer=quiet_trainer(devices=2), **arguments).state_dict()))


def test_the_command_line_tests_a_checkpoint_whose_source_is_gone(resnet, cli):
    train("ppo", "tests.networks.test_pretrained:filmed", pretrained="eyes", channels=[4])
    shutil.rmtree("eyes")
    code, _, error = cli("test --ckpt_path model.ckpt --trust_checkpoint --trainer.logger false")
    assert code == 0, error


def filmed():
    return Strict(PICTURE, spaces.Discrete(2))


@pytest.mark.parametrize("name", ["ResNetForImageClassification", "Dinov2Model"])
def test_an_onnx_file_holds_both_models(name):
    publish(name, "eyes", **IMAGE_MODELS[name]), text_model()
    env = partial(Strict, spaces.Dict(camera=PICTURE, task=spaces.Text(9)))
    policy = make_policy("sac", env, pretrained="eyes", text_encoder="words", hidden_sizes=[8])
    export_onnx(policy, "policy.onnx", texts=["go left"])
    session, frame = onnxruntime.InferenceSession("policy.onnx"), PICTURE.sample()
    vector = json.loads(session.get_modelmeta().custom_metadata_map["texts"])["go left"]
    (action,) = session.run(None, {"observation.camera": frame[None], "observation.task": np.float32([vector])})
    np.testing.assert_allclose(action[0], policy.act({"camera": frame, "task": "go left"}), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("dreamerv3", {}, "this DreamerV3 reads images in its own way"),
        ("ppo", {"encoder": "mlp"}, "with an mlp or your own encoder"),
        ("ppo", {"channels": [5]}, r"has the channels \[4, 6\]"),
        ("tdmpc2", {"conv_size": 4}, "conv_size would do nothing with a pretrained model"),
        ("ppo", {"pretrained": None, "pretrained_lr_scale": 0.1}, "would do nothing without pretrained"),
        ("ppo", {"pretrained": "./absent"}, r"Cannot read the pretrained model \./absent"),
    ],
)
def test_what_cannot_work_is_refused(resnet, name, arguments, cause):
    with pytest.raises(ConfigError, match=cause):
        make_policy(name, partial(Strict, PICTURE), **{"pretrained": "eyes"} | SMALL[name][1] | arguments)


def test_weights_that_lack_a_layer_and_a_missing_extra_are_named(resnet, monkeypatch):
    weights = load_file("eyes/model.safetensors")
    save_file({name: each for name, each in weights.items() if "stages.1" not in name}, "eyes/model.safetensors")
    with pytest.raises(ConfigError, match=r"weights lack encoder\.stages\.1"):
        make_policy("ppo", partial(Strict, PICTURE), pretrained="eyes")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ConfigError, match=r"pip install '\.\[pretrained\]'"):
        make_policy("ppo", partial(Strict, PICTURE), pretrained="eyes")


def test_neither_a_folder_nor_a_checkpoint_can_name_code(resnet):
    Path("eyes/own.py").write_text("raise SystemExit('it ran')")
    named = {"auto_map": {"AutoModel": "own.Model"}, "_attn_implementation": "./eyes", "attn_implementation": "./eyes"}
    config = Path("eyes/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | named))
    train("ppo", pretrained="eyes", data={"total_steps": 0})
    checkpoint = read_checkpoint("model.ckpt")
    saved = checkpoint[KEY]["pretrained"]["config"]
    assert not named.keys() & saved.keys()
    saved |= named
    torch.save(checkpoint, "named.ckpt")
    assert backbones_in(load_policy("named.ckpt"))[0].model.config._attn_implementation == "eager"
    saved["model_type"] = "timm_wrapper"
    torch.save(checkpoint, "other.ckpt")
    with pytest.raises(ConfigError, match=r"of type timm_wrapper\. Choose one of the types resnet"):
        load_policy("other.ckpt")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shape"), [("microsoft/resnet-18", (512, 3, 3)), ("facebook/dinov2-small", (384, 7, 7))]
)
def test_the_hubs_models_load(name, shape):
    env = partial(Strict, spaces.Dict(camera=spaces.Box(0, 255, (96, 96, 3), np.uint8), task=spaces.Text(9)))
    policy = make_policy("sac", env, pretrained=name, text_encoder="sentence-transformers/all-MiniLM-L6-v2")
    (backbone,) = backbones_in(policy)
    assert backbone.map_shape([3, 96, 96]) == shape
    assert backbone.mean.flatten().tolist() == pytest.approx([0.485, 0.456, 0.406])
    cup, mug, door = map(policy.texts.vector, ["pick up the cup", "grab the mug", "open the door"])
    assert cup @ mug > cup @ door + 3
    policy.texts.known = {"pick up the cup", "open the drawer", "close the drawer"}
    assert [*map(policy.texts.taken_for, ["grab the mug", "shut the drawer"])] == [
        "pick up the cup",
        "close the drawer",
    ]
    for text in ("make me a sandwich", "stop", "the drawer", "put the cup in the drawer"):
        with pytest.raises(ConfigError, match=r"is near none|could mean"):
            policy.texts.taken_for(text)
