"""How fast does each model decode the first one's codes of a store, on one core?

The models take turns on each recording. `hvdac evaluate` gives their quality.
"""

import argparse
import json
import time
from pathlib import Path

import torch

import hvdac


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("store", type=Path)
    parser.add_argument("--codebooks", type=int)
    args = parser.parse_args()
    torch.set_num_threads(1)
    codecs, store = [hvdac.load(x, device="cpu") for x in args.models], hvdac.Store(args.store)
    seconds = [0.0] * len(codecs)
    for number in range(len(store)):
        codes = codecs[0].encode(store.audio(number), store.sample_rate).codes[:, : args.codebooks]
        for place, codec in enumerate(codecs):
            if not number:
                codec.decode(codes)  # to warm up
            began = time.perf_counter()
            codec.decode(codes)
            seconds[place] += time.perf_counter() - began
    for model, own in zip(args.models, seconds, strict=True):
        real_time = float(store.lengths.sum() / store.sample_rate / own)
        print(json.dumps({"model": model, "times_real_time": real_time, "ratio": seconds[0] / own}))


if __name__ == "__main__":
    main()
