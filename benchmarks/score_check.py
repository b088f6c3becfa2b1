"""Checks `hvdac.evaluate` against direct calls to pystoi, pesq, Whisper and jiwer.

    python benchmarks/score_check.py SPEECH_FOLDER [RECOGNISER]

The direct side uses none of hvdac's code. Recordings must be mono, and under 20 seconds long.
"""

import io
import sys
import tempfile
from pathlib import Path

import av
import jiwer
import numpy as np
import pesq
import pyloudnorm
import pystoi
import soundfile
import soxr
import torch
import transformers

import hvdac

RATE, CODEBOOKS = 16000, 12


def read(path: Path) -> np.ndarray:
    samples, rate = soundfile.read(path, dtype="float32")
    samples = soxr.resample(samples, rate, RATE)
    gain = 10 ** ((-16 - pyloudnorm.Meter(RATE).integrated_loudness(samples)) / 20)
    return (samples * min(gain, 1 / np.abs(samples).max())).astype(np.float32)


def opus(samples: np.ndarray) -> np.ndarray:
    file, frame = io.BytesIO(), av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
    frame.sample_rate = RATE
    with av.open(file, "w", "ogg") as container:
        stream = container.add_stream("libopus", RATE, layout="mono", bit_rate=6000)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    file.seek(0)
    decoded, rate = soundfile.read(file, dtype="float32")  # libsndfile's decoder, not FFmpeg's
    return soxr.resample(decoded, rate, RATE)


@torch.no_grad()
def mimi(model: transformers.MimiModel, samples: np.ndarray) -> np.ndarray:
    given = torch.from_numpy(soxr.resample(samples, RATE, 24000))[None, None]
    decoded = model(given, num_quantizers=CODEBOOKS).audio_values[0, 0].numpy()
    return soxr.resample(decoded, 24000, RATE)


def main(folder: str, recogniser: str = "openai/whisper-tiny") -> None:
    listener = transformers.pipeline("automatic-speech-recognition", recogniser)
    model = transformers.MimiModel.from_pretrained("kyutai/mimi")

    def hear(samples: np.ndarray) -> str:
        options = {"language": "en", "num_beams": 1}
        return listener.tokenizer.normalize(listener(samples, generate_kwargs=options)["text"])

    reals = [read(p) for p in sorted(Path(folder).rglob("*")) if p.suffix in (".wav", ".flac")]
    words = [hear(real) for real in reals]
    systems = {"opus:6": opus, "kyutai/mimi": lambda samples: mimi(model, samples)}
    with tempfile.TemporaryDirectory() as scratch:
        store = hvdac.extract([folder], f"{scratch}/store", sample_rate=RATE)
        options = {"metrics": ["stoi", "pesq", "wer"], "codebooks": [CODEBOOKS]}
        found = hvdac.evaluate([*systems], store, recogniser=recogniser, **options)["models"]
    for name, code in systems.items():
        pairs = [(real, np.pad(code(real), (0, RATE))[: len(real)]) for real in reals]
        direct = {
            "stoi": np.mean([pystoi.stoi(*pair, RATE) for pair in pairs]),
            "pesq": np.mean([pesq.pesq(RATE, *pair, "wb") for pair in pairs]),
            "wer": jiwer.wer(words, [hear(fake) for _, fake in pairs]),
        }
        print(f"{name}, {found[name]['bitrate']:.0f} bit/s, {len(reals)} recordings")
        for metric, value in direct.items():
            print(f"  {metric}: hvdac {found[name][metric]:.4f}, direct {value:.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
