"""The guide's algorithms work as printed, from a file outside the package."""

import csv
import re
from pathlib import Path

import pytest

from rl_lightning.cli import main
from rl_lightning.runtime.checkpoint import read_checkpoint
from tests.conftest import ROOT
from tests.support import same_weights

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture
def guide(tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)
    Path("guide.py").write_text("\n".join(blocks))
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


def test_the_example_subclass_logs_its_term(guide):
    logger = "--trainer.logger CSVLogger --trainer.logger.save_dir logs"
    fit(f"--model guide.SmallValues --model.penalty 0.5 --model.rollout_steps 8 --data.total_steps 64 {logger}")
    assert "loss/size" in next(Path("logs").rglob("metrics.csv")).read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
