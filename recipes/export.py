"""Exports a shipped recipe's model from PyTorch, with its published weights: `export.py NAME FILE.onnx`."""

import argparse
import tempfile
from pathlib import Path

import torch
import transformers


class Classifier(torch.nn.Module):
    loader = transformers.AutoModelForImageClassification
    inputs, outputs, axes = ("pixel_values",), ("logits",), ("batch",)

    def __init__(self, model):
        super().__init__()
        self.model = model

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
    first_inputs = ("input_ids", "position_ids")

    def __init__(self, model):
        super().__init__(model)
        layers = range(self.model.config.num_hidden_layers)
        self.cached = [f"{layer}.{kind}" for layer in layers for kind in ("key", "value")]
        self.inputs = (*self.first_inputs, *(f"past_key_values.{name}" for name in self.cached))
        self.outputs = ("logits", *(f"present.{name}" for name in self.cached))

    def forward(self, *tensors):
        ids, positions, *past = tensors
        cache = filled_cache(past)
        mask = torch.ones(ids.shape[0], past[0].shape[2] + ids.shape[1], dtype=torch.int64)
        arguments = {"attention_mask": mask, "position_ids": positions, "past_key_values": cache}
        logits = self.model(ids, **arguments, use_cache=True, logits_to_keep=1).logits
        return logits, *tensors_of(cache)

    def example(self):
        return torch.full((2, 3), 1000), torch.arange(5, 8).repeat(2, 1), *self.example_cache()

    def example_cache(self):
        config = self.model.config
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        depth = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
        return [torch.zeros(2, heads, 5, depth) for _ in self.cached]

    def dynamic_axes(self):
        tokens, cache = {0: "batch", 1: "seq"}, {0: "batch", 2: "past"}
        return tokens, tokens, *(cache for _ in self.cached)


def filled_cache(past):
    cache = transformers.DynamicCache()
    for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
        cache.update(keys, values, layer)
    return cache


def tensors_of(cache):
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


class TextEncoder(Classifier):
    inputs, outputs, axes = ("input_ids",), ("last_hidden_state",), ("batch", "source")

    def forward(self, *tensors):
        return self.model.get_encoder()(*tensors).last_hidden_state

    def example(self):
        return (torch.full((2, 16), 1000),)


class TextDecoder(Decoder):
    """Attends to an encoder's output. A bundle projects that to keys and values once, so they need be no inputs."""

    loader = transformers.AutoModelForSeq2SeqLM
    first_inputs = ("input_ids", "encoder_hidden_states")

    def forward(self, *tensors):
        ids, encoded, *past = tensors
        cache = transformers.EncoderDecoderCache(filled_cache(past), transformers.DynamicCache())
        result = self.model(decoder_input_ids=ids, encoder_outputs=(encoded,), past_key_values=cache, use_cache=True)
        return result.logits, *tensors_of(cache.self_attention_cache)

    def example(self):
        return torch.full((2, 3), 1000), torch.zeros(2, 7, self.model.config.hidden_size), *self.example_cache()

    def dynamic_axes(self):
        tokens, _, *cache = super().dynamic_axes()
        return tokens, {0: "batch", 1: "source"}, *cache


MODELS = {
    "bert": (Encoder, "google-bert/bert-base-uncased", "86b5e0934494bd15c9632b12f734a8a67f723594"),
    "flan_t5": (TextDecoder, "google/flan-t5-small", "0fc9ddf78a1e988dac52e2dac162b0ede4fd74ab"),
    "gpt2": (Decoder, "openai-community/gpt2", "607a30d783dfa663caf39e06633721c8d4cfcd7e"),
    "resnet50": (Classifier, "microsoft/resnet-50", "34c2154c194f829b11125337b98c8f5f9965ff19"),
    "smollm2": (Decoder, "HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac"),
    "vit": (Classifier, "google/vit-base-patch16-224", "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3"),
}


@torch.no_grad()
def export(name, path):
    """An encoder that the model needs goes beside it, as NAME_encoder.onnx."""
    kind, repository, commit = MODELS[name]
    model = kind.loader.from_pretrained(repository, revision=commit, dtype=torch.float32)
    if kind is TextDecoder:
        save(TextEncoder(model).eval(), path.with_stem(f"{path.stem}_encoder"))
    save(kind(model).eval(), path)


def save(module, path):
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
