"""What do the small presets of the other families learn?

TRAIN and VALID are stores of mono speech. `tiny-stereo` learns the same recordings, which are mixed
in pairs, each panned to a random place. The runs are trained side by side, one process each.
"""

import argparse
import json
import math
from pathlib import Path

import numpy as np
import soundfile
from presets import parse_paths, score, train_side_by_side

import hvdac

MONO = "tiny-snac", "tiny-vae", "tiny-causal"


def panned(audio: np.ndarray, place: float) -> np.ndarray:
    """Returns stereo [2, samples] of constant power. `place` runs from 0 at the left to 1."""
    angle = place * math.pi / 2
    return np.outer([math.cos(angle), math.sin(angle)], audio).astype(np.float32)


def stereo_store(mono: Path, out: Path) -> Path:
    """Makes a store of each recording with the next one 12 dB under it, both panned at random."""
    if not out.exists():
        source, random = hvdac.Store(mono), np.random.default_rng(0)
        folder = out.with_name(f"{out.name}-audio")
        folder.mkdir(exist_ok=True)
        for number in range(len(source)):
            main, other = (source.audio(one % len(source)) for one in (number, number + 1))
            other = np.resize(other, len(main)) * main.std() / other.std() / 4
            mix = panned(main, random.random()) + panned(other, random.random())
            soundfile.write(folder / f"{number}.wav", mix.T, source.sample_rate, "FLOAT")
        hvdac.extract([folder], out, sample_rate=source.sample_rate, channels="keep")
    return out


def separations(run: Path, store: Path) -> list[float]:
    """Returns by how many dB each recording, given on one side alone, stays louder on that side."""
    codec, source, found = hvdac.load(run), hvdac.Store(store), []
    for number in range(len(source)):
        for side in (0, 1):
            tokens = codec.encode(panned(source.audio(number), side), source.sample_rate)
            powers = np.square(codec.decode(tokens)).mean(1)
            found.append(10 * math.log10(powers[side] / powers[1 - side]))
    return found


def main() -> None:
    args = parse_paths(argparse.ArgumentParser(description=__doc__))
    stereo = argparse.Namespace(
        train=stereo_store(args.train, args.out / "stereo-train"),
        valid=stereo_store(args.valid, args.out / "stereo-valid"),
        out=args.out,
    )
    stores = dict.fromkeys(MONO, args) | {"tiny-stereo": stereo}
    train_side_by_side(args, {name: [name] for name in stores}, stores)
    for name, own in stores.items():
        flags = ["--metric=stereo_error"] if own is stereo else []
        print(json.dumps({"system": name} | score(own, [str(args.out / name)], *flags)[0]))
    kept = separations(args.out / "tiny-stereo", args.valid)
    print(json.dumps({"separation_db": {"least": min(kept), "mean": float(np.mean(kept))}}))


if __name__ == "__main__":
    main()
