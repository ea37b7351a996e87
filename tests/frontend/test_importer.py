import ml_dtypes
import numpy as np
import onnx
import pytest

from buildsys.errors import BuildError
from buildsys.frontend import import_model
from buildsys.frontend.element_types import LOW_BIT_TYPES, type_code
from buildsys.ir.operations import RequirementError
from buildsys.ir.tensor_evaluator import evaluate_graph
from buildsys.ir.tensor_text import format_graph
from buildsys.recipe.options import Dimension, Interface
from tests.frontend.models import evaluate, floats, imported, parse

SUM = "(float[a] x, float[b] w) => (float[a] y) { s = Add(x, w) y = Relu(s) }"


def test_one_message_lists_every_unsupported_node():
    model = parse("""(float[1,1,4] x) => (float[4] y, float[4] z) {
        [first] a = local.Mystery(x)  b = Relu(a)  [second] y = local.Enigma(b)  [third] z = Relu<tilt=2>(x) }""")
    with pytest.raises(BuildError) as error:
        import_model(model)
    lines = str(error.value).splitlines()
    assert lines[0].startswith("3 nodes")
    assert ["first" in lines[1], "local.Enigma" in lines[2], "'tilt'" in lines[3]] == [True] * 3


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = com.microsoft.QuickGelu<beta=1.0>(x)", "attribute beta is not supported"),
        ('y = Pad<mode="mirror">(x, i)', "mode='mirror' is not supported"),
        ("y = Cast<to=8>(x)", "string is not supported"),
        ("y = Add(x, i)", "float32 and int64"),
        ("y = MatMul(x, x)", "3 and 2"),
        ("y = Reshape(x, i)", "sizes"),
        ("y = Softmax<axis=2>(x)", "axis 2 is out of range"),
        ("y = Gather(x, i)", "within an extent of 2"),
        ("y = Relu(nothing)", "nothing defines the tensor 'nothing'"),
        ("a = Relu(y) y = Relu(a)", "nothing defines"),
        ("e = Cast<to=17>(x) y = Relu(e)", "cannot compute in float8_e4m3fn"),
        ("a = ArgMax<keepdims=0>(x) y = Unsqueeze(x, a)", "input 'x'"),
    ],
)
def test_a_bad_node_is_refused_with_its_cause(body, message):
    with pytest.raises(BuildError, match=message):
        import_model(parse(f"(float[2,3] x) => (float[2,3] y) {{ {body} }}", i=[4, 5]))


@pytest.mark.parametrize(("opset", "message"), [(6, "older than 7"), (99, "opset 99")])
def test_opsets_out_of_range_are_refused(opset, message):
    with pytest.raises(BuildError, match=message):
        import_model(parse(SUM, opset))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b"<html>", "not an ONNX model"),
        (b"version https://git-lfs", "LFS"),
    ],
)
def test_a_missing_or_broken_file_is_named(tmp_path, content, message):
    path = tmp_path / "net.onnx"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(BuildError, match=f"net.onnx.*{message}"):
        import_model(path)


@pytest.mark.parametrize(
    ("interface", "message"),
    [
        (Interface(dims={"A": Dimension()}), "no dimension 'A'; did you mean 'a'"),
        (Interface(inputs={"X": (1,)}), "no input 'X'; did you mean 'x'"),
        (Interface(inputs={"x": (1, 2)}), "has 1 axes, not 2"),
        (Interface(outputs=("S",)), "no tensor 'S'; did you mean 's'"),
        (Interface(dims={"a": Dimension(2, 2), "b": Dimension(3, 9)}), "must be equal"),
    ],
)
def test_a_recipe_that_does_not_fit_the_model_is_refused(interface, message):
    with pytest.raises(BuildError, match=message):
        import_model(parse(SUM), interface)


def test_outputs_may_be_any_tensors_and_the_rest_is_not_looked_at():
    model = parse("(float[2] x) => (float[2] y) { s = Neg(x) t = Identity(s) y = local.Mystery(t) }")
    graph = import_model(model, Interface(inputs={"x": ("n",)}, outputs=("s", "t", "x")))
    results = evaluate_graph(graph, {"x": np.float32([1, 2, 3])})
    assert {name: x.tolist() for name, x in results.items()} == {"s": [-1, -2, -3], "t": [-1, -2, -3], "x": [1, 2, 3]}


def test_dimensions_that_must_agree_become_one_and_keep_both_ranges():
    graph = imported(parse(SUM), a=(0, 20), b=(3, 30))
    assert graph.inputs[0].shape == graph.inputs[1].shape
    with pytest.raises(ValueError, match=r"b must lie in 3\.\.30"):
        evaluate_graph(graph, {"x": floats(2), "w": floats(2)})


def test_a_name_that_is_a_formula_is_one_if_the_graph_agrees():
    body = "c = Concat<axis = 0>(x, w)  y = Add(c, v) }"
    graph = imported(parse('(float[a] x, float[b] w, float["a + b"] v) => (float[] y) {' + body))
    a, b = graph.dimensions
    assert graph.inputs[2].shape == (a + b,)


def test_a_table_of_positions_bounds_the_dimension_and_is_read_without_a_check():
    body = "n = Shape(x) i = Slice(positions, zero, n) e = Gather(table, i) y = Add(x, e)"
    graph = imported(
        parse(f"(float[n] x) => (float[n] y) {{ {body} }}", positions=range(16), zero=[0], table=floats(16))
    )
    ((n, typical),) = graph.dimensions.items()
    assert (n.high, typical, graph.outputs["y"].shape) == (16, 1, (n,))
    assert "require" not in format_graph(graph)


def test_a_shape_that_breaks_a_requirement_is_refused_by_the_nodes_name():
    model = parse("(float[n] x) => (float[?,4] y) { [fold] y = Reshape(x, s) }", s=[-1, 4])
    assert evaluate(model, x=floats(8))["y"].shape == (2, 4)
    with pytest.raises(ValueError, match="node 'fold'"):
        evaluate(model, x=floats(9))


def test_opening_an_axis_that_the_graph_hard_codes_is_refused():
    model = parse("(float[1,4] x) => (float[1,4] y) { y = Reshape(x, s) }", s=[1, 4])
    with pytest.raises(BuildError, match="fixes batch at 1"):
        import_model(model, Interface(inputs={"x": ("batch", 4)}))


@pytest.mark.parametrize("body", ["y = Gather(x, i)", "u = Cast<to=1>(i) y = ScatterElements(x, i, u)"])
@pytest.mark.parametrize("index", [3, -4])
def test_an_index_out_of_range_is_an_error_of_the_run(body, index):
    with pytest.raises(RequirementError):
        evaluate(parse(f"(float[3] x, int64[1] i) => (float[?] y) {{ {body} }}"), x=floats(3), i=np.array([index]))


def test_a_branch_that_is_not_taken_raises_no_error():
    model = parse("""(float[3] x, int64[3] i, bool c) => (float[3] y) { y = If(c) <
        then_branch = a () => (float[3] p) { p = Gather(x, i) },
        else_branch = b () => (float[3] q) { q = Neg(x) } > }""")
    inputs = {"x": floats(3), "i": np.array([9, 0, 0])}
    np.testing.assert_array_equal(evaluate(model, **inputs, c=np.array(False))["y"], -inputs["x"])
    with pytest.raises(RequirementError):
        evaluate(model, **inputs, c=np.array(True))


def test_local_functions_take_attributes_and_may_not_recurse():
    text = """(float[2] x) => (float[2] y) { a = local.Leak<slope=0.5>(x) y = local.Leak(a) }
        <domain: "local", opset_import: ["" : 20, "local" : 1]> Leak <slope: float = 0.25> (v) => (w) { w = %s }"""
    assert evaluate(parse(text % "LeakyRelu<alpha: float = @slope>(v)"), x=np.float32([-8, 3]))["y"].tolist() == [-1, 3]
    with pytest.raises(BuildError, match="nest more than"):
        import_model(parse(text % "local.Leak(v)"))


def test_sparse_initializers_are_read():
    model = parse("(float[2,2] x) => (float[2,2] y) { y = Add(x, w) }")
    values, indices = (
        onnx.numpy_helper.from_array(np.float32([5]), "w"),
        onnx.numpy_helper.from_array(np.array([[1, 0]])),
    )
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [2, 2]))
    assert evaluate(model, x=np.ones((2, 2), np.float32))["y"].tolist() == [[1, 1], [6, 1]]


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("w.bin", None),
        ("../w.bin", "outside"),
        ("link.bin", "outside"),
        ("gone.bin", "not exist"),
        ("short.bin", "damaged"),
    ],
)
def test_external_data_is_read_from_the_models_folder_only(tmp_path, location, message):
    folder, weights = tmp_path / "model", floats(4)
    folder.mkdir()
    for path in (folder / "w.bin", tmp_path / "w.bin"):
        path.write_bytes(b"ab" + weights.tobytes())
    (folder / "link.bin").symlink_to(tmp_path / "w.bin")
    (folder / "short.bin").write_bytes(b"abc")
    model = parse("(float[4] x) => (float[4] y) { y = Mul(x, w) }", w=weights)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location, offset=2)
    model.graph.initializer[0].ClearField("raw_data")
    (folder / "net.onnx").write_bytes(model.SerializeToString())
    if message:
        with pytest.raises(BuildError, match=message):
            import_model(folder / "net.onnx")
    else:
        np.testing.assert_array_equal(evaluate(folder / "net.onnx", x=weights)["y"], weights * weights)


def test_a_long_chain_of_shape_arithmetic_meets_no_recursion_limit():
    chain = " ".join(f"s{n + 1} = Add(s{n}, one)" for n in range(1500))
    graph = imported(
        parse(f"(float[n] x) => (float[?] y) {{ s0 = Shape(x) {chain} y = ConstantOfShape(s1500) }}", one=[1])
    )
    assert graph.outputs["y"].shape == (graph.inputs[0].shape[0] + 1500,)


@pytest.mark.parametrize("name", [name for name in LOW_BIT_TYPES if name.startswith("float") and "e8m0" not in name])
def test_every_half_float_rounds_to_a_low_bit_float_as_ml_dtypes_does(name):
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x = x[~np.isnan(x)].astype(np.float32)
    model = parse(
        f"(float[n] x) => (float[n] y) {{ e = Cast<to={type_code(name)}, saturate=0>(x) y = Cast<to=1>(e) }}", 28
    )
    np.testing.assert_array_equal(evaluate(model, x=x)["y"], x.astype(getattr(ml_dtypes, name)).astype(np.float32))


def test_every_half_float_keeps_its_bits():
    bits = np.arange(2**16, dtype=np.uint16)
    bits = bits[~np.isnan(bits.view(np.float16))]
    model = parse("(uint16[n] x) => (float16[n] h, uint16[n] y) { h = BitCast<to=10>(x) y = BitCast<to=4>(h) }", 26)
    results = evaluate(model, x=bits)
    assert results["h"].tobytes() == results["y"].tobytes() == bits.tobytes()


def test_random_operators_have_their_distributions_and_follow_their_seeds():
    model = parse("""(float[n] x, float[1,3] logits) => (float[n] u, float[n] v, float[n] g, float[n] b, int32[1,?] m) {
        u = RandomUniformLike<low=2.0, high=4.0, seed=1.0>(x)  v = RandomUniformLike<low=2.0, high=4.0, seed=2.0>(x)
        g = RandomNormalLike<mean=1.0, scale=3.0>(x)  b = Bernoulli(x)  m = Multinomial<sample_size=40000>(logits) }""")
    draws = evaluate(model, x=np.full(40000, 0.2, np.float32), logits=np.log(np.float32([[1, 2, 5]])))
    moments = [
        draws["u"].min(),
        draws["u"].mean(),
        draws["u"].max(),
        draws["g"].mean(),
        draws["g"].std(),
        draws["b"].mean(),
    ]
    np.testing.assert_allclose(moments, [2, 3, 4, 1, 3, 0.2], atol=0.05)
    np.testing.assert_allclose(np.bincount(draws["m"][0]) / 40000, [1 / 8, 2 / 8, 5 / 8], atol=0.01)
    assert abs(np.corrcoef(draws["u"], draws["v"])[0, 1]) < 0.02
