"""A differential fuzzer: random ONNX graphs, built for every target and compared with a reference."""
