"""Transcribes English speech with Whisper: `transcribe.py build/whisper.bundle speech.wav`.

Run `make model RECIPE=recipes/whisper.yaml` first, and `pip install librosa`.
"""

import sys

import buildsys_runtime
import librosa
import numpy as np

RATE, PIECE = 16000, 30 * 16000  # Whisper hears 30 seconds at a time.
TASK = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"


def log_mel(samples):
    padded = librosa.util.fix_length(samples, size=PIECE)
    power = librosa.feature.melspectrogram(y=padded, sr=RATE, n_fft=400, hop_length=160, n_mels=80, pad_mode="reflect")
    levels = np.log10(power[:, :-1].clip(1e-10))
    return (np.maximum(levels, levels.max() - 8) + 4) / 4


if len(sys.argv) != 3:
    sys.exit(__doc__)
model, (audio, _) = buildsys_runtime.load(sys.argv[1]), librosa.load(sys.argv[2], sr=RATE)
prompt = model.tokenizer.encode_template(TASK)
# All pieces are started before any is read, so that they decode as one batch.
answers = [model.generate(prompt, source=log_mel(audio[at : at + PIECE])) for at in range(0, len(audio), PIECE)]
for answer in answers:
    for text in answer:
        print(text, end="", flush=True)
print()
