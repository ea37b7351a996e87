"""Continues a prompt with SmolLM2, greedily: `generate.py build/smollm2.bundle "Once upon a time"`.

Run `make model RECIPE=recipes/smollm2.yaml` first, and `pip install "tokenizers>=1"`.
"""

import sys

import buildsys_runtime
import numpy as np

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def generate(model, prompt):
    """Yields tokens. The key/value cache stays in the context, so each run is given only what is new."""
    with model.context() as context:
        tokens, seen = prompt, 0
        while True:
            positions = np.arange(seen, seen := seen + len(tokens))
            logits = context.run({"input_ids": np.array([tokens]), "position_ids": positions[None]})["logits"]
            tokens = [int(logits[0, -1].argmax())]
            yield tokens[0]


if __name__ == "__main__":
    from itertools import islice, takewhile

    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    if len(sys.argv) != 3 or not sys.argv[2]:
        sys.exit(__doc__)
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    (end,) = tokenizer.encode("<|im_end|>").ids
    tokens = generate(buildsys_runtime.load(sys.argv[1]), tokenizer.encode(sys.argv[2]).ids)
    print(sys.argv[2] + tokenizer.decode(list(islice(takewhile(end.__ne__, tokens), 64))))
