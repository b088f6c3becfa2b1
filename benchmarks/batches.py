"""How fast are a store's recordings encoded, beside another checkout and a padded loop?

The loop sorts the clips, pads batches of 16 and calls the same module, with no levelling or checks.
Each side has a process and one core. The sides take turns, and each one's best round counts.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import hvdac


@torch.no_grad()
def padded_loop(codec: hvdac.TrainedCodec, clips: list[np.ndarray]) -> None:
    tensors = sorted(map(torch.from_numpy, clips), key=len)
    for start in range(0, len(tensors), 16):
        audio = torch.nn.utils.rnn.pad_sequence(tensors[start : start + 16], batch_first=True)
        missing = -audio.shape[1] % (codec.module.hop_length * codec.module.frame_multiple)
        codec.module.encode(torch.nn.functional.pad(audio, (0, missing))[:, None])


def one_side(args: argparse.Namespace) -> float:
    codec, store = hvdac.load(args.model, device="cpu"), hvdac.Store(args.store)
    clips = [store.audio(number) for number in range(len(store))]
    codec.encode(clips[:4], store.sample_rate)  # to warm up
    with tempfile.TemporaryDirectory() as work:
        began = time.perf_counter()
        if args.side == "loop":
            padded_loop(codec, clips)
        elif args.side == "encode":
            codec.encode(clips, store.sample_rate)
        else:
            hvdac.tokenize(args.model, args.store, Path(work, "codes"), device="cpu").close()
        return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("store", type=Path, help="at the model's rate")
    parser.add_argument("--against", type=Path, help="another checkout")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--side", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        return print(one_side(args))
    here, seconds = Path(__file__).resolve().parents[1], {}
    sides = [("loop", here), ("encode", here), ("tokenize", here)]
    sides += [(side, args.against) for side in ("encode", "tokenize") if args.against]
    for side, checkout in sides * args.rounds:
        command = [sys.executable, __file__, args.model, args.store, "--side", side]
        variables = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
        name = side if checkout == here else f"the other's {side}"
        own = float(subprocess.check_output(command, env=variables))
        seconds[name] = min(own, seconds.get(name, own))
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
