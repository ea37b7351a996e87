"""Exports a shipped recipe's model from PyTorch, with its published weights: `export.py NAME FILE.onnx`."""

import argparse
import tempfile
from pathlib import Path

import torch
import transformers


class Classifier(torch.nn.Module):
    loader = transformers.AutoModelForImageClassification
    inputs, outputs, axes = ("pixel_values",), ("logits",), ("batch",)

    def __init__(self, repository, commit):
        super().__init__()
        self.model = self.loader.from_pretrained(repository, revision=commit, dtype=torch.float32)

    def forward(self, *tensors):
        result = self.model(**dict(zip(self.inputs, tensors, strict=True)))
        return tuple(result[name] for name in self.outputs)

    def example(self):
        return (torch.zeros(2, 3, 224, 224),)  # The exporter would take an extent of 1 as fixed.


class Encoder(Classifier):
    loader = transformers.AutoModel
    inputs = ("input_ids", "attention_mask", "token_type_ids")
    outputs, axes = ("last_hidden_state", "pooler_output"), ("batch", "seq")

    def example(self):
        mask = torch.ones(2, 16, dtype=torch.int64)
        mask[-1, -3:] = 0
        return torch.full_like(mask, 1000), mask, torch.zeros_like(mask)


MODELS = {
    "bert": (Encoder, "google-bert/bert-base-uncased", "86b5e0934494bd15c9632b12f734a8a67f723594"),
    "resnet50": (Classifier, "microsoft/resnet-50", "34c2154c194f829b11125337b98c8f5f9965ff19"),
    "vit": (Classifier, "google/vit-base-patch16-224", "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3"),
}


@torch.no_grad()
def export(name, path):
    kind, repository, commit = MODELS[name]
    module = kind(repository, commit).eval()
    program = torch.onnx.export(
        module,
        module.example(),
        input_names=module.inputs,
        output_names=module.outputs,
        dynamic_shapes=(tuple(dict(enumerate(module.axes)) for _ in module.inputs),),
        verbose=False,
    )
    # The exporter's notes hold this machine's paths, which would change the model's hash.
    graph = program.model.graph
    for item in (graph, *graph.all_nodes()):
        item.metadata_props.clear()
    program.model.producer_version = torch.__version__.partition("+")[0]

    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        program.save(Path(folder, path.name), external_data=True)
        # The model's own file comes last, so that it is there only if its data is.
        for file in sorted(Path(folder).iterdir(), key=lambda file: file.name == path.name):
            file.replace(path.parent / file.name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=MODELS)
    parser.add_argument("path", type=Path)
    export(**vars(parser.parse_args()))
