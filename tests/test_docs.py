"""The manual's examples work as printed."""

import csv
import re
import shlex
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import lightning as L
import pytest
import torch
from matplotlib.figure import Figure

import rl_lightning
from rl_lightning import EnvDataModule, collect, export_onnx, load_policy, make_policy, make_trainer
from rl_lightning.cli import main
from rl_lightning.runtime.checkpoint import read_checkpoint
from tests.conftest import ROOT
from tests.probes import check_action, small_hunt
from tests.runtime.two_ranks import results
from tests.support import bare_env, quiet_trainer, same_weights, small, small_data

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GUIDE = ROOT / "docs/writing-an-algorithm.md"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def pages_with(language):
    return pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, language)], ids=lambda p: p.name)


@pytest.fixture
def guide(tmp_path, monkeypatch):
    Path("guide.py").write_text("\n".join(blocks(GUIDE, "python")))
    monkeypatch.syspath_prepend(tmp_path)


def fit(arguments):
    main(f"fit --data.env CartPole-v1 --data.num_envs 8 --data.val_every 0 {arguments}".split())


def test_the_example_algorithm_learns_and_resumes_exactly(guide):
    common = "--model guide.Reinforce --data.total_steps 24000 --trainer.logger false"
    fit(f"{common} --run_dir straight")
    fit(f"{common} --run_dir stopped --trainer.max_steps 8000")
    fit(f"{common} --ckpt_path stopped/last.ckpt --trainer.max_steps -1")
    assert same_weights(*(read_checkpoint(f"{run}/last.ckpt")["state_dict"] for run in ("straight", "stopped")))
    main("test --ckpt_path stopped/best.ckpt --trust_checkpoint --data.test_episodes 8 --trainer.logger false".split())  # noqa: SIM905
    returns = [
        float(row["return"]) for row in csv.DictReader(Path("stopped/test_episodes.csv").read_text().splitlines())
    ]
    assert sum(returns) / 8 > 100


def test_the_example_algorithm_compiles_and_agrees_on_two_ranks(guide, tmp_path):
    def run(rank):
        sys.path.append(str(tmp_path))
        model = import_module("guide").Reinforce(rollout_steps=8, compile=True)
        trainer = quiet_trainer(devices=2, strategy="ddp")
        with torch.compiler.set_stance(force_backend="aot_eager"):
            trainer.fit(model, EnvDataModule("CartPole-v1", num_envs=2, total_steps=96, val_every=0))
        return model.state_dict(), model.updates["total"].compiled

    (first, is_compiled), (second, _) = results(run)
    assert is_compiled
    assert same_weights(first, second)


def test_the_example_subclass_can_be_swept_and_logs_its_term(guide):
    short = "--model.rollout_steps 8 --data.env CartPole-v1 --data.total_steps 16 --data.val_episodes 1 --test false"
    logger = "--trainer.logger CSVLogger --trainer.logger.save_dir logs"
    main(f"sweep --model guide.SmallValues --grid.model.penalty [0.5] --seeds [0] --run_dir s {short} {logger}".split())
    assert "penalty: 0.5" in Path("s/best.yaml").read_text()
    assert "loss/size" in next(Path("logs").rglob("metrics.csv")).read_text()


@pytest.fixture
def run_a():
    """The finished run that the pages call `runs/a`."""
    trainer = make_trainer("runs/a", logger=False, enable_progress_bar=False)
    trainer.fit(small("sac"), small_data("sac", total_steps=8))
    Path("mine.yaml").write_text("data: {num_envs: 2}")


@pages_with("bash")
def test_commands_resolve(page, run_a, cli):
    for line in re.findall(r"^rl-lightning (?!sync|presets)(.*)", "".join(blocks(page, "bash")), re.MULTILINE):
        code, _, error = cli(f"{shlex.join(shlex.split(line, comments=True))} --print_config")
        assert code == 0, f"{line}: {error}"


@pages_with("yaml")
def test_configs_resolve(page, cli):
    for block in blocks(page, "yaml"):
        Path("page.yaml").write_text(block)
        code, _, error = cli(f"{'sweep' if 'search:' in block else 'fit'} --config page.yaml --print_config")
        assert code == 0, error


class Robot:
    """Is unplugged after a few actions."""

    def __init__(self):
        self.env, self.sent = bare_env("pusht"), 0

    def observe(self):
        return self.env.reset(seed=self.sent)[0]

    def send(self, action):
        check_action(self.env.action_space, action)
        self.sent += 1
        if self.sent == 7:
            raise ConnectionAbortedError


def save(name, path="best.ckpt", **data_arguments):
    trainer = quiet_trainer()
    model = small(name, **{"noise_levels": 10} if name == "diffusion" else {})
    trainer.fit(model, small_data(name, total_steps=0, **data_arguments))
    trainer.save_checkpoint(path)


def taken_for_granted(page):
    """What a page's snippets assume that the reader has."""
    names = {"L": L, "torch": torch, "env": bare_env("CartPole-v1")}
    match page.stem:
        case "algorithms":
            names["observations"] = torch.zeros(2, 4)
        case "buffers":
            names["td_errors"] = torch.ones(256)
        case "checkpoints":
            names |= {"model": small("ppo"), "data": small_data("ppo")}
            make_trainer("runs/a", logger=False).fit(small("ppo"), small_data("ppo"))
        case "demonstrations":
            save("sac")
        case "multi-agent":
            save("qmix")
            env = small_hunt()
            sizes = {"states": (2, 128), "masks": (2, 4, 9), "inputs": (2, 4, 32)}
            names |= {"env": env, "observations": env.reset()[0]} | {key: torch.ones(sizes[key]) for key in sizes}
        case "robot-learning":
            pusht = EnvDataModule("pusht", env_kwargs={"max_steps": 8})
            collect(pusht, make_policy("ppo", "pusht"), "pushes-v0", episodes=2)
            save("diffusion", env="pusht", demonstrations="pushes-v0")
            names["robot"] = Robot()
        case "shipping":
            save("sac", "runs/a/best.ckpt")
            export_onnx(load_policy("runs/a/best.ckpt"), "policy.onnx")
        case "tracking":
            names["figure"] = Figure()
        case "world-models":
            names["features"] = torch.zeros(2, 1536)
    return names


@pytest.mark.parametrize("page", [page for page in PAGES[1:] if blocks(page, "python")], ids=lambda page: page.name)
def test_python_runs(page):
    """The README's is in test_public_api.py."""
    names = {name: getattr(rl_lightning, name) for name in rl_lightning.__all__} | taken_for_granted(page)
    for block in blocks(page, "python"):
        # The robot's loop has no end of its own, and there may be no GPU to ask for.
        with suppress(ConnectionAbortedError, rl_lightning.ResourceError):
            exec(block, names)
    if "logger" in names:
        names["logger"].finalize("success")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
