"""The parts of bin/demo that handle audio: COMMAND PATH..."""

import sys
from pathlib import Path

import numpy as np
import soundfile

from hvdac import Store, UserError
from hvdac.corpus.listing import Corpus
from hvdac.corpus.recipe import Group, Recipe
from hvdac.corpus.split import Split

RATE = 16000


def synthesise(folder: Path) -> None:
    """Writes files of gliding notes with overtones, in bursts."""
    random, time = np.random.default_rng(0), np.arange(4 * RATE) / RATE
    for number in range(100):
        pitch = np.interp(time, np.linspace(0, 4, 9), random.uniform(90, 400, 9))
        phase = 2 * np.pi * np.cumsum(pitch) / RATE
        tone = sum(random.random() / k * np.sin(k * phase) for k in range(1, 16))
        bursts = np.sin(np.pi * random.uniform(1, 4) * time) ** 2
        hiss = random.normal(0, 0.003, len(time))
        soundfile.write(folder / f"{number}.wav", 0.2 * tone * bursts + hiss, RATE)


def fraction(folder: Path) -> None:
    """Prints the smallest validation fraction that holds some files out, or 0 if none does."""
    entries = Corpus(Recipe(RATE, {"audio": Group(["."])}), folder).entries()
    entries = [entry for entry in entries if entry.claimed and entry.size > 0]
    counts = {f: sum(map(Split(f).holds_out, entries)) for f in (0.03, 0.1, 0.3)}
    print(next((f for f, count in counts.items() if 3 <= count <= len(entries) / 2), 0))


def clips(store: Path, folder: Path) -> None:
    """Writes up to ten seconds of each of the four longest recordings."""
    folder.mkdir(parents=True, exist_ok=True)
    with Store(store) as opened:
        for place, number in enumerate(np.argsort(-opened.lengths)[:4], 1):
            samples = opened.audio(number, 0, 10 * RATE)
            soundfile.write(folder / f"{place}.wav", samples, RATE, "FLOAT")


if __name__ == "__main__":
    command = {"synthesise": synthesise, "fraction": fraction, "clips": clips}[sys.argv[1]]
    try:
        command(*map(Path, sys.argv[2:]))
    except UserError as error:
        sys.exit(f"Error: {error}")
