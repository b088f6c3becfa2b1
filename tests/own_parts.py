"""Modules that use what a researcher's might: noise, buffers, dropout, tied and frozen weights."""

import torch
from torch import nn

import hvdac


class Viewing(nn.Module):
    def forward(self, x):
        return x.view(-1).tanh().view(x.shape)


class Changed(hvdac.DAC):
    """A DAC with one plain torch layer in place of a fast one."""

    def __init__(self, config):
        super().__init__(config)
        width = config.decoder_dim >> len(config.decoder_rates)
        self.decoder.model[-3] = nn.Sequential(nn.Conv1d(width, width, 3, padding=1), nn.GELU())
        self.decoder.model[1].block[0] = Viewing()


class Noisy(hvdac.DAC):
    """Its noise is a keyed draw, and it has a loss of its own."""

    loss_weights = hvdac.DAC.loss_weights | {"power": 0.5}

    def draw(self, random, frames):
        return {"noise": random.normal(size=(1, frames * self.hop_length))}

    def forward(self, audio, draws):
        output = super().forward(audio + 0.1 * draws["noise"], draws)
        output.losses["power"] = output.latents.square().mean((1, 2))
        return output


class Stateful(hvdac.DAC):
    """Its buffers and its dropout depend on the rank, and two of its layers share a weight."""

    def __init__(self, config):
        super().__init__(config)
        width = config.latent_width()
        first, second = nn.Conv1d(width, width, 1), nn.Conv1d(width, width, 1)
        second.weight = first.weight
        self.encoder = nn.Sequential(
            self.encoder, nn.BatchNorm1d(width), nn.Dropout(), first, second
        )


class Plain(hvdac.Discriminator):
    def __init__(self, config, sample_rate):
        super().__init__(config, sample_rate)
        self.first, self.last = nn.Conv1d(1, 4, 16, 8), nn.Conv1d(4, 1, 3)

    def forward(self, audio):
        hidden = self.first(audio).tanh()
        return self.last(hidden), [hidden]


class Distilled(hvdac.Loss):
    """A trained head predicts what a frozen teacher makes of the audio."""

    def __init__(self, config, sample_rate):
        super().__init__(config, sample_rate)
        self.teacher = nn.Conv1d(1, 2, 20, 20).requires_grad_(False)
        self.head = nn.Conv1d(8, 2, 1)

    def forward(self, output, batch):
        wanted = self.teacher(batch.audio)
        return (self.head(output.latents)[:, :, : wanted.shape[2]] - wanted).square().mean((1, 2))


class Located(hvdac.Loss):
    """How far each excerpt is from the stored audio that the batch says it came from."""

    def forward(self, output, batch):
        distances = []
        places = zip(batch.store_numbers, batch.recordings, batch.starts, strict=True)
        for excerpt, (store, recording, start) in zip(batch.audio[:, 0], places, strict=True):
            stored = batch.stores[store].audio(
                int(recording), int(start), int(start) + len(excerpt)
            )
            distances.append(1 - torch.cosine_similarity(excerpt, torch.from_numpy(stored), 0))
        return torch.stack(distances)


class Scalar(hvdac.Loss):
    def forward(self, output, batch):
        return output.audio.mean()


class Short(hvdac.DAC):
    def decode(self, codes):
        return super().decode(codes)[:, :, 1:]


class Halved(hvdac.DAC):
    def decode(self, codes):
        return super().decode(codes) / 2


class Negative(hvdac.DAC):
    def encode(self, audio):
        return super().encode(audio) - 16


class Shifted(hvdac.DAC):
    def forward(self, audio, draws):
        output = super().forward(audio, draws)
        output.codes.add_(16)
        return output


class Undeclared(Noisy):
    loss_weights = hvdac.DAC.loss_weights


class ScoresOnly(Plain):
    def forward(self, audio):
        return super().forward(audio)[0]


class Listener(nn.Module):
    """A teacher with random weights, a buffer, and another rate than the codec's."""

    sample_rate, replayable = 8000, True

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv1d(1, 4, 40, 40), nn.BatchNorm1d(4), nn.Dropout(0.5))

    def forward(self, audio):
        states = self.layers(audio[:, None]).mT
        return [states, states.square()]


class Deaf(Listener):
    def forward(self, audio):
        return super().forward(audio.detach())


class FixedLength(hvdac.DAC):
    def decode(self, codes):
        return super().decode(codes) / int(codes.shape[2])  # which a tracer takes for a constant


class Sorted(hvdac.DAC):
    def decode(self, codes):
        return super().decode(codes).cummax(2).values  # which ONNX lacks
