"""`buildsys tune` on a device whose memory is not the host's."""

import buildsys_runtime
import onnx

import buildsys
from tests.support import assert_close
from tests.tuning.test_tune import CASE, tune


def test_it_times_candidates_and_the_winners_build(tmp_path):
    onnx.save(CASE.model(), tmp_path / "net.onnx")
    recipe = tmp_path / "net.yaml"
    recipe.write_text("{model: net.onnx, dims: {rows: 70}, target: vulkan}")
    output = tune(recipe, "--verbose").output
    assert "vulkan: tuned 2 groups" in output
    assert output.count(" us with ") > 2
    with buildsys_runtime.load(buildsys.build(recipe, tmp_path / "net.bundle", frozen=True)) as model:
        inputs = CASE.inputs({"rows": 70})
        assert_close(model.run(inputs), CASE.expected(inputs))
