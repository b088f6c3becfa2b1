"""Trains a small language model on a token store, and decodes what it samples to a WAV file.

hvdac features tokenize run corpus --out codes
python examples/language_model.py run codes sample.wav
"""

import argparse

import numpy as np
import soundfile
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, RandomSampler

import hvdac


class Windows(Dataset[Tensor]):
    """Every stretch of `frames` frames in a token store, each as codes [frames, codebooks]."""

    def __init__(self, store: hvdac.Store, frames: int) -> None:
        self.store, self.frames = store, frames  # a store may be sent to a DataLoader's workers
        counts = (store.column("codes_length") - frames + 1).clip(0)
        self.firsts = np.concatenate([[0], counts.cumsum()])  # each recording's first window
        if not len(self):
            raise SystemExit(f"No recording of {store.path} has {frames} frames. Lower --frames.")

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def __getitem__(self, index: int) -> Tensor:
        recording = int(self.firsts.searchsorted(index, "right")) - 1
        start = index - int(self.firsts[recording])
        return torch.from_numpy(self.store.codes(recording, start, start + self.frames))


class LanguageModel(nn.Module):
    """A GRU that reads each frame's codebooks in turn, and predicts the next code."""

    def __init__(self, codebooks: int, size: int, width: int = 128) -> None:
        super().__init__()
        self.codebooks, self.size = codebooks, size
        self.embedding = nn.Embedding(codebooks * size, width)
        self.gru = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, size)

    def forward(
        self, codes: Tensor, position: int = 0, state: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Turns flattened codes [batch, time] into logits [batch, time, size] for the next ones."""
        codebook = (position + torch.arange(codes.shape[1])) % self.codebooks
        outputs, state = self.gru(self.embedding(codes + codebook * self.size), state)
        return self.head(outputs), state

    @torch.no_grad()
    def sample(self, first_code: Tensor, frames: int) -> Tensor:
        """Returns new codes [frames, codebooks]."""
        codes, state = [first_code.view(1, 1)], None
        for position in range(frames * self.codebooks - 1):
            logits, state = self(codes[-1], position, state)
            codes.append(logits[:, -1].softmax(-1).multinomial(1))
        return torch.cat(codes).view(frames, self.codebooks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="the codec that made the token store")
    parser.add_argument("codes", help="the token store")
    parser.add_argument("out", help="the WAV file to write")
    parser.add_argument("--steps", type=int, default=300, help="updates of the language model")
    parser.add_argument("--frames", type=int, default=32, help="frames in a training window")
    parser.add_argument("--seconds", type=float, default=3, help="the length of the sample")
    parser.add_argument("--trust", help="for a codec of your own class: its config or module")
    args = parser.parse_args()

    torch.manual_seed(0)
    codec = hvdac.load(args.model, trust=args.trust)
    if set(codec.codebook_strides) != {1}:
        parser.error("this example models only codebooks of one rate, and not SNAC or a VAE")
    windows = Windows(hvdac.Store(args.codes), args.frames)
    sampler = RandomSampler(windows, replacement=True, num_samples=16 * args.steps)
    model = LanguageModel(len(codec.codebook_sizes), max(codec.codebook_sizes))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for step, batch in enumerate(DataLoader(windows, 16, sampler=sampler, num_workers=2), 1):
        codes = batch.flatten(1)  # [batch, frames * codebooks]
        loss = F.cross_entropy(model(codes[:, :-1])[0].mT, codes[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step in (1, args.steps) or step % 50 == 0:
            print(f"Step {step}: {loss.item() / np.log(2):.2f} bits for each code")

    sampled = model.sample(windows[0][0, 0], round(args.seconds * codec.frame_rate))
    soundfile.write(args.out, codec.decode(sampled).T, codec.output_rate, "FLOAT")
    print(f"Wrote {args.out}.")


if __name__ == "__main__":
    main()
