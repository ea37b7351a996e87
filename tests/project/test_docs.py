"""Every recipe shown in the docs builds, and every shipped recipe is locked."""

import re
from pathlib import Path

import pytest
import yaml

import buildsys
from buildsys.bundle.reader import read_manifest
from buildsys.frontend import fetch_model
from buildsys.recipe.loader import load_recipe
from buildsys.recipe.lock import lock_path, pinned_model, read_lock
from tests.project.conftest import ROOT

PAGES = sorted((*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")))
SHIPPED = sorted(ROOT.glob("recipes/*.yaml"))
EXAMPLES = {
    text: f"{page.name}-{number}"
    for page in PAGES
    for number, text in enumerate(re.findall(r"^```ya?ml\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL), 1)
}


@pytest.fixture(scope="module")
def default_model():
    recipe = ROOT / "recipes" / "minilm.yaml"
    return fetch_model(pinned_model(load_recipe(recipe).model, read_lock(lock_path(recipe))))


@pytest.mark.parametrize("text", EXAMPLES, ids=EXAMPLES.values())
def test_a_recipe_in_the_docs_builds(text, default_model, tmp_path):
    """The default recipe's model stands in for a local one, and for the model of a fragment that names none."""
    folder = tmp_path / "recipes"
    folder.mkdir()
    for shipped in SHIPPED:
        (folder / shipped.name).write_text(shipped.read_text())
    named = yaml.safe_load(text).keys() & {"model", "extends"}
    (folder / "example.yaml").write_text(text if named else f"model: net.onnx\n{text}")
    recipe = load_recipe(folder / "example.yaml")
    if isinstance(recipe.model, Path):
        assert recipe.model.resolve().is_relative_to(tmp_path.resolve())
        recipe.model.parent.mkdir(parents=True, exist_ok=True)
        recipe.model.symlink_to(default_model)
    bundle = buildsys.build(recipe.path, tmp_path / "example.bundle")
    assert len(read_manifest(bundle)["targets"]) == len(recipe.targets)
    bundle.unlink()


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_a_shipped_recipe_has_ranges_and_a_lock(path):
    recipe, lock = load_recipe(path), read_lock(lock_path(path))
    assert recipe.interface.dims and all(each.min is not None and each.max for each in recipe.interface.dims.values())
    assert lock["inputs"]["targets"].keys() == {target.arch for target in recipe.targets}


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())]
    assert links and not [(page.name, link) for page, link in links if not (page.parent / link).exists()]
