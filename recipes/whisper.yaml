# Speech to text, from Optimum's export of Whisper on the hub. transcribe.py runs it.
entries:
  decoder:
    model: {hub: Xenova/whisper-tiny, file: onnx/decoder_model_merged.onnx}
    task: generate
    tokenizer: {hub: openai/whisper-tiny}
    dims:
      encoder_sequence_length / 2: {min: 1, max: 1500, typical: 1500}
  encoder:
    model: {hub: Xenova/whisper-tiny, file: onnx/encoder_model.onnx}
    inputs: {input_features: [batch, 80, 3000]}
    outputs: [last_hidden_state]
    dims: {batch: 1}

targets:
  - cpu
  - arch: cuda:sm_90a
    precision: fp16
