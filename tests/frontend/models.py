"""Small models in ONNX's text format, and what ONNX Runtime makes of them."""

import numpy as np
import onnx.parser
import onnxruntime

from buildsys.frontend import import_model
from buildsys.ir.tensor_evaluator import evaluate_graph
from buildsys.ir.tensor_verifier import verify_graph
from buildsys.recipe.options import Dimension, Interface


def parse(text, opset=20, **initializers):
    domains = f'"" : {opset}, "com.microsoft" : 1, "local" : 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{domains}]> model {text}")
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in initializers.items()
    )
    return model


def imported(model, **dims):
    graph = import_model(model, Interface(dims={name: Dimension(*each) for name, each in dims.items()}))
    verify_graph(graph)
    return graph


def evaluate(model, **inputs):
    return evaluate_graph(imported(model), inputs)


def onnx_runtime(model, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs), strict=True))


def floats(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(np.float32)


def integers(below, *shape, dtype=np.int64):
    return np.random.default_rng(sum(shape)).integers(0, below, shape).astype(dtype)
