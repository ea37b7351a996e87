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

    def dynamic_axes(self):
        return tuple(dict(enumerate(self.axes)) for _ in self.inputs)


class Encoder(Classifier):
    loader = transformers.AutoModel
    inputs = ("input_ids", "attention_mask", "token_type_ids")
    outputs, axes = ("last_hidden_state", "pooler_output"), ("batch", "seq")

    def example(self):
        mask = torch.ones(2, 16, dtype=torch.int64)
        mask[-1, -3:] = 0
        return torch.full_like(mask, 1000), mask, torch.zeros_like(mask)


class Decoder(Classifier):
    """One graph for the prompt and for each token after it, with the key/value cache as inputs and outputs."""

    loader = transformers.AutoModelForCausalLM

    def __init__(self, repository, commit):
        super().__init__(repository, commit)
        layers = range(self.model.config.num_hidden_layers)
        self.cached = [f"{layer}.{kind}" for layer in layers for kind in ("key", "value")]
        self.inputs = ("input_ids", "position_ids", *(f"past_key_values.{name}" for name in self.cached))
        self.outputs = ("logits", *(f"present.{name}" for name in self.cached))

    def forward(self, *tensors):
        ids, positions, *past = tensors
        cache = transformers.DynamicCache(config=self.model.config)
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        mask = torch.ones(ids.shape[0], past[0].shape[2] + ids.shape[1], dtype=torch.int64)
        arguments = {"attention_mask": mask, "position_ids": positions, "past_key_values": cache}
        logits = self.model(ids, **arguments, use_cache=True, logits_to_keep=1).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    def example(self):
        config = self.model.config
        past = (torch.zeros(2, config.num_key_value_heads, 5, config.head_dim) for _ in self.cached)
        return torch.full((2, 3), 1000), torch.arange(5, 8).repeat(2, 1), *past

    def dynamic_axes(self):
        tokens, cache = {0: "batch", 1: "seq"}, {0: "batch", 2: "past"}
        return tokens, tokens, *(cache for _ in self.cached)


MODELS = {
    "bert": (Encoder, "google-bert/bert-base-uncased", "86b5e0934494bd15c9632b12f734a8a67f723594"),
    "resnet50": (Classifier, "microsoft/resnet-50", "34c2154c194f829b11125337b98c8f5f9965ff19"),
    "smollm2": (Decoder, "HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac"),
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
        dynamic_shapes=(module.dynamic_axes(),),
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
