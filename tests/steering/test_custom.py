"""A recipe's own templates, and its entry points."""

import re
import shutil

import buildsys_runtime
import numpy as np
import onnx
import pytest

import buildsys
from buildsys import BuildError
from buildsys.bundle.reader import read_manifest
from buildsys.running.opening import has_emulator, open_bundle
from tests.cuda.devices import has_hopper
from tests.project.conftest import NETWORK, ROOT, Project
from tests.support import Case, assert_close

LEAKY = Case(
    "(float[n, 8] x) => (float[n, 8] y) { m = MatMul(x, w)  a = LeakyRelu<alpha = 0.25>(m)  y = Add(a, x) }",
    {"w": (8, 8)},
    ({"n": 5},),
)
EVERYWHERE = """{% set tasks = 1 %}
for (index_t i = 0; i < {{ output.size }}; ++i)
  {{ output }}[i] = {{ inputs[0] }}[i] < 0.0f ? {{ inputs[0] }}[i] * {{ attributes.alpha }} : {{ inputs[0] }}[i];
"""


def with_template(folder, text, rule="match: LeakyRelu", family="cpu", settings=""):
    project = Project(folder, LEAKY, f"{settings}\noperators: [{{{rule}, templates: {{{family}: own.j2}}}}]")
    (folder / "own.j2").write_text(text)
    return project


def test_the_example_runs_its_operator_on_cpu_and_cuda(tmp_path, cli):
    shutil.copytree(ROOT / "recipes" / "custom", tmp_path / "custom")
    printed = cli("verify", tmp_path / "custom" / "recipe.yaml", *([] if has_hopper() else ["--emulate"]))
    assert printed.count(": matches") == 2


@pytest.mark.parametrize("arch", ["cpu", "cuda:sm_90a", "vulkan"], indirect=True)
def test_a_template_overrides_a_standard_operator(arch, tmp_path):
    project = with_template(tmp_path, EVERYWHERE, "match: a", arch.partition(":")[0], f"target: {arch}")
    bundle = buildsys.build(project.recipe, project.bundle)
    assert any(kernel["name"].startswith("custom") for kernel in read_manifest(bundle)["targets"][arch]["kernels"])
    with open_bundle(bundle, arch, emulate=has_emulator(arch) and not has_hopper()) as model:
        assert_close(model.run(project.inputs), LEAKY.expected(project.inputs))


def test_an_ascend_template_uses_tiles(tmp_path):
    text = """{% set tasks = inputs[0].shape[0] %}
const Place<UbTile<float, 1, 8>> x(0), y(32);
TLOAD(*x(1, 8), *by_rows({{ inputs[0] }} + task * 8, 1, 8, 8));  pipe_barrier(PIPE_ALL);
TMULS(*y(1, 8), *x(1, 8), {{ attributes.alpha }});  pipe_barrier(PIPE_ALL);
TMAX(*y(1, 8), *y(1, 8), *x(1, 8));  pipe_barrier(PIPE_ALL);
TSTORE(*by_rows({{ output }} + task * 8, 1, 8, 8), *y(1, 8));
"""
    project = with_template(tmp_path, text, family="ascend", settings="target: ascend:a2\ndims: {n: {max: 64}}")
    with open_bundle(buildsys.build(project.recipe, project.bundle), emulate=True) as model:
        assert_close(model.run(project.inputs), LEAKY.expected(project.inputs))


def test_verify_blames_a_wrong_template_and_the_lock_pins_its_text(tmp_path, cli):
    project = with_template(tmp_path, EVERYWHERE)
    cli("build", project.recipe, "-o", project.bundle)
    (tmp_path / "own.j2").write_text(EVERYWHERE.replace("< 0.0f", "< 0.5f"))
    assert "templates.cpu.sha256" in cli("build", project.recipe, "-o", project.bundle, "--frozen", status=1)
    assert "the template of the operator rule 'LeakyRelu'" in cli("verify", project.recipe, status=1)


def test_an_operator_with_no_reference_gets_its_shapes_from_the_rule(tmp_path, cli):
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["" : 20, "mine" : 1]> g (float[n, 3] x) => (y, k) {
             y, k = mine.Twice<label = "*/ \\" oops">(x)
           }"""
    )
    text = """{% set tasks = 1 %}
{% if output_number == 0 %}
for (index_t i = 0; i < {{ output.size }}; ++i) {{ output }}[i] = {{ inputs[0] }}[i % {{ inputs[0].size }}];
{% else %}
{{ output }}[0] = sizeof {{ attributes.label }};
{% endif %}"""
    rule = "match: mine.Twice, outputs: [{shape: ['2 * inputs[0].shape[0]', 3]}, {shape: [], dtype: int64}]"
    project = with_template(tmp_path, text, rule)
    project.save_model(model)
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    outputs = buildsys_runtime.load(buildsys.build(project.recipe, project.bundle)).run({"x": x})
    assert outputs["y"].tolist() == 2 * x.tolist() and outputs["k"] == len('*/ " oops') + 1
    assert "was not compared" in cli("verify", project.recipe)


@pytest.mark.parametrize(
    ("text", "rule", "message"),
    [
        ("\n{{ output.__class__.__mro__ }}", "match: a", "own.j2:2: access to attribute '__class__'"),
        ("{% include '/etc/passwd' %}", "match: a", "own.j2:1: no loader"),
        ("{{ 9 ** 999999999 }}", "match: a", "too large"),
        ("\n\n{% if %}", "match: a", "own.j2:3: Expected an expression"),
        ("{{ nothing }}", "match: a", "'nothing' is undefined"),
        ("{% if output.shape[0] == 1 %}{% endif %}", "match: a", "own.j2:1: a dynamic extent is not known"),
        ("{{ 1 if output.shape[0] % 2 else 2 }}", "match: a", "a dynamic extent is not known"),
        ("{{ 'x + ' ~ output.size }}", "match: a", "a dynamic extent is not known"),
        (EVERYWHERE, "match: a, outputs: [{shape: '[1] if inputs[0].shape == (1, 8) else [2]'}]", "is not known"),
        ("", "match: a", "how many tasks"),
        ("{% set tasks, threads = 1, 2 %}", "match: a", "threads is 2, but on cpu must be from 1 to 1"),
        ("{% set tasks = 1 %}not C", "match: a", "own.j2:1:.*not"),
        ("{% set tasks = 1 %}\n{% for i in range(3) %}\n;\n{% endfor %}\nnot C\n;", "match: a", "own.j2:5:.*not"),
        ("{% set tasks = 1 %}\n{% if false %}\n;\n{% endif %}\nnot C", "match: a", "own.j2:5:.*not"),
        (EVERYWHERE, "match: Conv", "the operator rule 'Conv' matches no node"),
        (EVERYWHERE, "match: a, outputs: [{shape: 'inputs[3].shape'}]", "its shape rule at .*net.yaml"),
        (EVERYWHERE, "match: a, outputs: [{shape: [1.5]}]", "must give integers"),
    ],
)
def test_a_faulty_template_or_rule_is_named(text, rule, message, tmp_path):
    project = with_template(tmp_path, text, rule)
    with pytest.raises(BuildError, match=message):
        buildsys.build(project.recipe, project.bundle)


@pytest.mark.parametrize("settings", ["", "compiler: cc"])
def test_a_call_of_an_undefined_function_fails_the_build(settings, tmp_path):
    text = "{% set tasks = 1 %}extern float NAME(float); {{ output }}[0] = NAME({{ inputs[0] }}[0]);"
    project = with_template(tmp_path, text.replace("NAME", "log1pf"), settings=settings)
    buildsys_runtime.load(buildsys.build(project.recipe, project.bundle)).run(project.inputs)
    (tmp_path / "own.j2").write_text(text.replace("NAME", "nowhere"))
    with pytest.raises(BuildError, match=r"undefined .*nowhere"):
        buildsys.build(project.recipe, project.bundle)


def test_verify_compares_all_around_an_operator_with_no_reference(tmp_path, cli):
    text = """<ir_version: 10, opset_import: ["" : 20, "mine" : 1]> g (float[n, 3] x) => (y) {
        before = LeakyRelu<alpha = 0.25>(x)  own = mine.Leak<alpha = 0.5>(before)  y = LeakyRelu<alpha = 0.125>(own)
    }"""
    project = with_template(tmp_path, EVERYWHERE, "match: mine.Leak")
    project.save_model(onnx.parser.parse_model(text))
    printed = cli("verify", project.recipe)
    assert "cpu: matches" in printed and "what mine.Leak computes was not compared" in printed
    (tmp_path / "wrong.j2").write_text(EVERYWHERE.replace("< 0.0f", "< 0.5f"))
    for tensor in ("before", "y"):
        rules = (f"{{match: {m}, templates: {{cpu: {file}.j2}}}}" for m, file in (("own", "own"), (tensor, "wrong")))
        project.configure(f"operators: [{', '.join(rules)}]")
        assert re.search(rf"DIFFERS .* {tensor} ", cli("verify", project.recipe, status=1))


def test_a_bundle_never_replaces_a_sample(tmp_path, cli):
    project = Project(tmp_path / "a [1]", NETWORK)
    before = (project.folder / "in.npz").read_bytes()
    for samples in (".", "'**/*.npz'", "in.npz"):
        project.configure(f"samples: {samples}")
        assert "is an input of the build" in cli("build", project.recipe, "-o", project.folder / "in.npz", status=2)
    assert (project.folder / "in.npz").read_bytes() == before


def test_a_bundle_never_replaces_a_template_or_an_extended_recipe(tmp_path, cli):
    project = with_template(tmp_path, EVERYWHERE)
    (tmp_path / "child.yaml").write_text(f"extends: {project.recipe.name}")
    for output in (project.recipe, tmp_path / "own.j2"):
        assert "is an input of the build" in cli("build", tmp_path / "child.yaml", "-o", output, status=2)


def test_inspect_and_diff_see_every_entry_point(tmp_path, cli):
    project = Project(tmp_path, NETWORK, "entries: {whole: {}, half: {outputs: [active]}}")
    old = buildsys.build(project.recipe, tmp_path / "old.bundle")
    assert "active" in cli("inspect", old, "--no-kernels").partition("Entry half")[2]
    project.recipe.write_text(project.recipe.read_text().replace("[active]", "[y]"))
    assert "half: cpu weights added" in cli("diff", old, buildsys.build(project.recipe, project.bundle), status=1)


def test_a_target_without_a_template_is_refused(tmp_path):
    project = with_template(tmp_path, EVERYWHERE, family="cuda")
    with pytest.raises(BuildError, match="has no template for cpu"):
        buildsys.build(project.recipe, project.bundle)


@pytest.mark.parametrize("arch", ["cpu", "cuda:sm_90a", "vulkan"], indirect=True)
def test_entry_points_share_one_bundles_weights(arch, tmp_path, cli):
    project = Project(tmp_path, NETWORK, f"target: {arch}\nentries: {{whole: {{}}, half: {{outputs: [active]}}}}")
    manifest = read_manifest(buildsys.build(project.recipe, project.bundle))
    whole, half = ({w["file"] for w in each["targets"][arch]["weights"]} for each in manifest["entries"].values())
    assert half < whole
    emulate = has_emulator(arch) and not has_hopper()
    with open_bundle(project.bundle, arch, emulate=emulate) as model, model.context() as context:
        assert model.entries == ("whole", "half")
        for runner in (model, context):
            assert_close(runner.run(project.inputs), NETWORK.expected(project.inputs))
            assert runner.run(project.inputs, entry="half")["active"].shape == (3, 40)
            with pytest.raises(buildsys_runtime.Error, match="no entry point 'third'"):
                runner.run(project.inputs, entry="third")
    assert cli("verify", project.recipe, "--bundle", project.bundle, *["--emulate"] * emulate).count(": matches") == 2
    cli("build", project.recipe, "-o", project.bundle, "--frozen")
