"""The docs' recipes build, their listings and links are current, and every shipped recipe is locked."""

import re
from pathlib import Path

import pytest
import yaml

from buildsys.frontend import fetch_model
from buildsys.lock.file import lock_path, pinned_model, read_lock
from buildsys.recipe.loader import load_recipe
from tests.project.conftest import ROOT

PAGES = sorted((*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")))
SHIPPED = sorted(ROOT.glob("recipes/*.yaml"))
WALK_THROUGH, TUTORIAL = ROOT / "docs" / "matmul.md", ROOT / "docs" / "tutorial.md"
FENCED = re.compile(r"^(?:<!-- (\S+) -->\n)?```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def blocks(page, language):
    return [text for _, name, text in FENCED.findall(page.read_text()) if name == language]


EXAMPLES = {
    text: f"{page.name}-{number}"
    for page in PAGES
    if page not in (WALK_THROUGH, TUTORIAL)  # Each has a test of its own.
    for number, text in enumerate(blocks(page, "yaml"), 1)
}


@pytest.fixture(scope="module")
def default_model():
    recipe = ROOT / "recipes" / "minilm.yaml"
    return fetch_model(pinned_model(load_recipe(recipe).model, read_lock(lock_path(recipe))))


@pytest.mark.parametrize("text", EXAMPLES, ids=EXAMPLES.values())
def test_a_recipe_in_the_docs_fits_its_model(text, default_model, tmp_path, cli):
    """The default recipe's model stands in for a local one, and for the model of a fragment that names none."""
    folder = tmp_path / "recipes"
    folder.mkdir()
    for shipped in SHIPPED:
        (folder / shipped.name).write_text(shipped.read_text())
    named = yaml.safe_load(text).keys() & {"model", "extends", "entries"}
    (folder / "example.yaml").write_text(text if named else f"model: net.onnx\n{text}")
    recipe = load_recipe(folder / "example.yaml")
    if any(each.interface.task == "generate" for each in recipe.entries):  # An encoder cannot stand in for it.
        return
    if isinstance(recipe.model, Path):
        assert recipe.model.resolve().is_relative_to(tmp_path.resolve())
        recipe.model.parent.mkdir(parents=True, exist_ok=True)
        recipe.model.symlink_to(default_model)
    for target in recipe.targets:
        assert "launch" in cli("explain", recipe.path, "--target", target.arch)


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_a_shipped_recipe_has_ranges_and_a_lock(path):
    recipe, lock = load_recipe(path), read_lock(lock_path(path))
    assert recipe.interface.dims and all(each.min is not None and each.max for each in recipe.interface.dims.values())
    assert lock["inputs"]["targets"].keys() == {target.arch for target in recipe.targets}


def test_the_matmul_page_shows_what_the_compiler_prints(cli, tmp_path, monkeypatch):
    """A comment before each listing names its file in the dump. `...` is part of a line, or by itself any lines."""
    monkeypatch.chdir(tmp_path)
    (script,), (recipe,) = blocks(WALK_THROUGH, "python"), blocks(WALK_THROUGH, "yaml")
    exec(script, {})
    Path("dense.yaml").write_text(recipe)
    cli("build", "dense.yaml", "--dump", "dump")
    listings = [
        (glob, text) for glob, name, text in FENCED.findall(WALK_THROUGH.read_text()) if name in ("text", "cpp")
    ]
    assert {Path(glob).suffix for glob, _ in listings} == {".tensor", ".tile", ".block", ".cu", ".execute"}
    for glob, text in listings:
        (file,) = Path("dump/cuda_sm_90a").glob(glob)
        lines = ("(?s:.*)" if line == "..." else re.escape(line).replace(r"\.\.\.", ".*") for line in text.splitlines())
        assert re.search("^" + "\n".join(lines) + "$", file.read_text(), re.MULTILINE), f"{text}\n{file.read_text()}"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    pattern = re.compile(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)")
    links = [
        (page.name, page.parent / (file or page.name), anchor)
        for page in PAGES
        for file, anchor in pattern.findall(FENCED.sub("", page.read_text()))
    ]
    assert links and not [link for link in links if not link[1].exists()]
    assert not [(name, file.name, anchor) for name, file, anchor in links if anchor and anchor not in anchors(file)]


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)\)", (ROOT / "README.md").read_text()))
    assert listed == {page.name for page in ROOT.glob("docs/*.md")}
