"""Streams FOLDER/audio.npy through FOLDER's graphs in ragged chunks, with no torch imported."""

import sys
from pathlib import Path

import numpy as np
import onnxruntime


def streamed(path, values, axis, unit, random):
    session = onnxruntime.InferenceSession(path)
    given, *states = session.get_inputs()
    assert [f"next_{x.name}" for x in states] == [x.name for x in session.get_outputs()[1:]]
    state, results = {x.name: np.zeros((len(values), *x.shape[1:]), "f4") for x in states}, []
    cuts = unit * np.unique(random.integers(1, values.shape[axis] // unit, 12))
    for chunk in np.split(values, cuts if states else [], axis):
        result, *after = session.run(None, {given.name: chunk} | state)
        state = dict(zip(state, after, strict=True))
        results.append(result)
    return np.concatenate(results, 3 - axis)


for folder in map(Path, sys.argv[1:]):
    random = np.random.default_rng(0)
    facts = (
        onnxruntime.InferenceSession(folder / "decoder.onnx").get_modelmeta().custom_metadata_map
    )
    group, hop = int(facts["frame_multiple"]), int(facts["hop_length"])
    found = streamed(folder / "encoder.onnx", np.load(folder / "audio.npy"), 2, group * hop, random)
    np.save(folder / "found-codes", found)
    codes = np.load(folder / "codes.npy")
    np.save(folder / "found-audio", streamed(folder / "decoder.onnx", codes, 1, group, random))
assert "torch" not in sys.modules
