"""An encoder and a decoder as ONNX graphs, which need neither hvdac nor torch."""

import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hvdac.formats.common.files import NOTES, import_owner
from hvdac.formats.original import encoder_of
from hvdac.formats.weights import Format, Reloaded, Weights
from hvdac.models.causality import can_stream
from hvdac.models.hub_codec import HubCodec
from hvdac.models.interfaces import Codec
from hvdac.torchkit.layers import portable
from hvdac.torchkit.past import Past
from hvdac.torchkit.tracing import Fourier, Traceable
from hvdac.torchkit.weights import constant_weights
from hvdac.util.errors import UserError, first_line
from hvdac.util.varint import varint

_OPSET = 17


class _Half(nn.Module):
    """What one graph computes: its input and any state, to its output and the next state.

    Each state is flat, [batch, values], since a layer may have several rows for one example.
    """

    def __init__(self, codec: Codec, is_encoder: bool) -> None:
        super().__init__()
        self.codec, self.is_encoder, self.fourier = codec, is_encoder, Fourier()
        self._encoder = encoder_of(codec) if is_encoder else None
        self._has_state = can_stream(self._encoder or codec)
        self._shapes: list[list[int]] = []  # of one row of each state, from the first call

    def forward(self, x: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        codec = self.codec
        past = Past([one.reshape(-1, *n) for one, n in zip(state, self._shapes, strict=True)])
        with past.carried():
            if self.is_encoder:
                group = codec.hop_length * codec.frame_multiple
                codes = codec.encode(F.pad(x, (0, (group - x.shape[2] % group) % group))).mT
                y = codes.long() if codec.codebook_sizes else codes
            else:
                y = codec.decode(x.mT).reshape(x.shape[0], codec.audio_channels, -1)
        kept = past.tensors if self._has_state else []
        self._shapes = self._shapes or [[*one.shape[1:]] for one in kept]
        return y, *(one.reshape(x.shape[0], -1) for one in kept)


def write(weights: Weights, folder: Path) -> None:
    import_owner("onnxruntime")
    if torch.__version__ < "2.9":
        raise UserError("Exporting to ONNX needs torch 2.9 or later. Install the extra `onnx`.")
    codec = weights.build()
    facts: dict[str, Any] = {"sample_rate": codec.sample_rate, "output_rate": codec.output_rate}
    facts |= {"channels": codec.audio_channels, "hop_length": codec.hop_length}
    facts |= {"frame_multiple": codec.frame_multiple, "codebook_sizes": [*codec.codebook_sizes]}
    facts["loudness"] = None if isinstance(weights.loudness, tuple) else weights.loudness
    facts["encoder"] = weights.encoder_digest()
    frames = 3 * codec.frame_multiple
    frames *= -(-codec.sample_rate // (10 * frames * codec.hop_length))  # so a window fits
    codes = torch.zeros(2, frames, codec.code_width())
    examples = {"decoder": codes.long() if codec.codebook_sizes else codes}
    if not _misfit(encoder_of(codec)):  # a new decoder's is that of its original
        examples["encoder"] = torch.zeros(2, codec.audio_channels, frames * codec.hop_length - 1)
    for name, example in examples.items():
        graph = _traced(_Half(codec, name == "encoder"), example)
        (folder / f"{name}.onnx").write_bytes(graph + _metadata(facts))
    (folder / NOTES).write_text(json.dumps(facts))


@torch.no_grad()
def _traced(half: _Half, example: Tensor) -> bytes:
    # torch's newer exporter needs the `onnx` package, and so a protobuf that audiotools forbids.
    # The tracer imports that package only to look for ONNX Script's functions, and there are none.
    lookup = "torch.onnx._internal.torchscript_exporter.onnx_proto_utils._add_onnxscript_fn"
    names, axes = (
        ["audio", "codes"],
        {"audio": {0: "batch", 2: "samples"}, "codes": {0: "batch", 1: "frames"}},
    )
    given, made = names if half.is_encoder else names[::-1]
    with portable(half), constant_weights(half), mock.patch(lookup, lambda graph, _: graph):
        try:
            with Traceable(half.fourier):
                state = [torch.zeros_like(one) for one in half(example)[1:]]
                before = [f"state{number}" for number in range(len(state))]
                after = [f"next_{name}" for name in before]
                torch.onnx.export(
                    half.eval(),
                    (example, *state),
                    file := io.BytesIO(),
                    input_names=[given, *before],
                    output_names=[made, *after],
                    dynamic_axes=axes | {name: {0: "batch"} for name in before + after},
                    opset_version=_OPSET,
                    dynamo=False,
                )
        except (RuntimeError, TypeError, AttributeError) as error:
            raise UserError(
                f"Nothing was exported: ONNX cannot hold {type(half.codec).__name__} "
                f"({first_line(error)}). Export it as a .safetensors file."
            ) from error
    return file.getvalue()


def _metadata(facts: dict[str, Any]) -> bytes:
    """Returns `metadata_props` with each fact as JSON. Protobuf merges what is appended."""

    def field(number: int, value: bytes) -> bytes:
        return varint(number << 3 | 2) + varint(len(value)) + value

    entries = (field(1, k.encode()) + field(2, json.dumps(v).encode()) for k, v in facts.items())
    return b"".join(field(14, entry) for entry in entries)


def _run_graph(path: Path, chunks: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Runs a graph in onnxruntime on some chunks, and carries any state from each to the next."""
    runtime = import_owner("onnxruntime")
    try:
        return _run(runtime.InferenceSession(path, providers=["CPUExecutionProvider"]), chunks)
    except Exception as error:  # onnxruntime's errors have no other base
        raise UserError(
            f"Nothing was exported: onnxruntime cannot run {path.name} ({first_line(error)}). If "
            "the class is your own, take sizes from `x.shape`, and not from `len` or `int`."
        ) from error


def _run(session: Any, chunks: Sequence[np.ndarray]) -> list[np.ndarray]:
    given, *states = session.get_inputs()
    state, outputs = [np.zeros((len(chunks[0]), *x.shape[1:]), np.float32) for x in states], []
    for chunk in chunks if states else [np.concatenate(chunks, 2 if given.name == "audio" else 1)]:
        feed = {one.name: value for one, value in zip(states, state, strict=True)}
        output, *state = session.run(None, {given.name: chunk} | feed)
        outputs.append(output)
    return outputs


def reload(folder: Path, weights: Weights) -> Reloaded:
    """Runs each graph in two unequal chunks, if it has state."""
    codec = weights.build()

    def encode(audio: Tensor) -> Tensor:
        parts = np.split(audio.numpy(), [codec.hop_length * codec.frame_multiple], 2)
        return torch.from_numpy(np.concatenate(_run_graph(folder / "encoder.onnx", parts), 1)).mT

    def decode(codes: Tensor) -> Tensor:
        parts = np.split(codes.mT.contiguous().numpy(), [codec.frame_multiple], 1)
        return torch.from_numpy(np.concatenate(_run_graph(folder / "decoder.onnx", parts), 2))

    return Reloaded(
        encode if (folder / "encoder.onnx").exists() else None, decode, draws_noise=False
    )


def _misfit(codec: Codec) -> str | None:
    return "it is a codec of transformers" if isinstance(codec, HubCodec) else None


FORMAT = Format(
    write=write,
    files=("encoder.onnx", "decoder.onnx"),
    is_default_for=lambda path: path.suffix == ".onnx",
    misfit=_misfit,
    usage='import onnxruntime\n\nmodel = onnxruntime.InferenceSession("decoder.onnx")',
    owner="onnxruntime",
    reload=reload,
)
