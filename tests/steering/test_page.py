"""The page, in headless Chromium."""

import json
import os
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import sync_playwright

from buildsys.commands.explain import views_of
from buildsys.profiling.page import write_page
from tests.project.conftest import NETWORK, Project

HOSTILE = "</script><img src=x onerror=alert(1)>"
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture
def show():
    """Opens a file with no network. The page may raise no error, and ask for nothing else."""
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the page's tests need: apt-get install chromium")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=QUIET).new_page(offline=True)
        faults = []
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("request", lambda request: request.url.endswith(".html") or faults.append(request.url))
        yield lambda path: page.goto(path.as_uri()) and page
        assert not faults


def colours(page, canvas):
    script = "c => new Set(new Uint32Array(c.getContext('2d').getImageData(0, 0, c.width, c.height).data.buffer)).size"
    return page.eval_on_selector(canvas, script)


def test_a_profile_shows_its_charts_and_each_level_beside_the_source(show, tmp_path, cli):
    project, model = Project(tmp_path), NETWORK.model()
    model.graph.node[0].name = HOSTILE
    project.save_model(model)
    cli("build", project.recipe, "-o", project.bundle)
    cli("profile", project.bundle, "--seconds", 0, "--html", tmp_path / "p.html")
    page = show(tmp_path / "p.html")
    assert all(colours(page, canvas) > 3 for canvas in ("#lanes", "#graph", "#arena"))
    page.fill("#filter", "onerror")
    assert page.locator("#rows tr").count() == 1
    page.click("#rows tr")
    assert HOSTILE in page.inner_text("#facts") and "multiply_strip" in page.inner_text("#source")
    for level, word in (("Tensor", "contract over"), ("Tile", "accumulator"), ("Block", "function store_hook")):
        page.get_by_role("button", name=f"{level} IR").click()
        assert word in page.inner_text("#level")
    box = page.locator("#graph").bounding_box()
    page.click("#graph", position={"x": box["width"] * 5 / 6, "y": 66})
    assert "does not span the reduced axis" in page.inner_text("#facts")


def test_two_thousand_kernels(show, tmp_path):
    """The page holds one kernel's text at a time, however many there are."""
    first, second = views_of(Project(tmp_path, NETWORK, "targets: [cpu, 'ascend:a2']").recipe, None)
    launch, (file, source) = first.report["launches"][0], next(iter(first.sources.items()))
    many = [
        launch | {"kernel": f"k{n}", "nodes": [f"node {n}."], "not_fused": [{"launch": n // 2, "reason": ""}]}
        for n in range(2000)
    ]
    report = {**first.report, "launches": many, "blocks": {each["kernel"]: json.dumps(each) for each in many}}
    large = replace(first, report=report, sources={f"k{n}.c": f"// {n}\n{source}" for n in range(2000)})
    write_page(tmp_path / "e.html", file, [large, second])
    page = show(tmp_path / "e.html")
    assert page.locator("#rows tr").count() == 2000 and page.locator("*").count() < 12000
    page.fill("#filter", "node 1999.")
    page.click("#rows tr")
    assert page.inner_text("#source").startswith("// 1999")
    page.fill("#filter", "")
    page.select_option("#view", "ascend:a2")
    assert "tiles.h" in page.inner_text("#source") and page.is_hidden("#timeline")
