"""`hvdac features tokenize`."""

import json

import numpy as np
import pytest
import torch
from dac import DAC
from support import MICRO, as_ours, cli, mpirun, run, stock_model, voice

from hvdac import Store, UserError
from hvdac.audio.loudness import loudness
from hvdac.codec import inference, tokenizer
from hvdac.formats.load import load_weights as load


@torch.no_grad()
def stock_codes(model, samples):
    return model.encode(model.preprocess(torch.from_numpy(samples)[None, None], None))[1][0].T


def all_codes(path):
    with Store(path) as store:
        return [store.codes(number).tolist() for number in range(len(store))]


@pytest.mark.parametrize("strides", [[2, 4, 8, 8], [2, 4, 5, 8], [3, 2]], ids=str)
@pytest.mark.parametrize("length", [1, 16000, 40001])
def test_chunks_give_the_codes_of_one_whole_pass(strides, length, monkeypatch):
    monkeypatch.setattr(inference, "_CHUNK_SECONDS", 0.2)
    model = stock_model(encoder_rates=strides, decoder_rates=strides[::-1], codebook_size=256)
    samples, sizes = voice(3)[:length], []

    ours = as_ours(model)
    ours.encoder.register_forward_pre_hook(lambda _, given: sizes.append(given[0].shape[2]))
    with torch.no_grad():
        found = np.concatenate([*inference.codes_in_chunks(ours, [samples])])
    wanted = stock_codes(model, samples).numpy()
    assert found.shape == wanted.shape and (found != wanted).mean() < 0.001
    assert max(sizes) < 16000 and (length == 1 or len(np.unique(wanted)) > 8)


def test_a_store_of_codes(weights, words, capsys):
    cli(capsys, "features", "tokenize", weights, words, "--out", "codes")
    cli(capsys, "features", "verify", "codes")
    source, store, model = Store(words), Store("codes"), DAC.load(weights).eval()
    assert store.header["codes"]["model"] == load(weights).digest()
    assert json.loads(cli(capsys, "features", "info", "codes", "--json").out)["items"] == 60
    with pytest.raises(UserError, match="has no column gain"):
        source.column("gain")
    for number in (0, 31, 59):
        assert store.recording(number) == source.recording(number)
        levelled = source.audio(number) * store.column("gain")[number].astype(np.float32)
        assert loudness(levelled, 16000) == pytest.approx(-16, abs=1)
        assert (store.codes(number) != stock_codes(model, levelled).numpy()).mean() < 0.005

    command = "features", "tokenize", weights, words, "--out", "codes"
    assert "up to date" in cli(capsys, *command).err
    assert "--overwrite" in cli(capsys, *command, "--keep-level", status=2).err
    cli(capsys, *command, "--keep-level", "--overwrite")
    assert (Store("codes").codes(0) != stock_codes(model, source.audio(0)).numpy()).mean() < 0.005
    said = cli(capsys, "train", MICRO, "--train", "codes", "--out", "run", status=2).err
    assert "holds codes, not audio" in said
    assert "another --out" in cli(capsys, *command[:-1], words, "--overwrite", status=2).err


@pytest.mark.slow
def test_ranks_carry_on_an_unfinished_store(weights, words, capsys, monkeypatch):
    command = "features", "tokenize", weights, words, "--out"
    cli(capsys, *command, "whole")
    write_shard = tokenizer.Tokenizer.write_shard

    def write_one(*arguments):
        if arguments[-1].recordings.start:
            raise ZeroDivisionError
        write_shard(*arguments)

    monkeypatch.setattr(tokenizer.Tokenizer, "write_shard", write_one)
    with pytest.raises(ZeroDivisionError):
        cli(capsys, *command, "broken")
    assert "is unfinished" in cli(capsys, "features", "info", "broken", status=2).err
    assert "Carrying on: 1 " in run(*mpirun(2), "hvdac", *command, "broken")
    assert all_codes("broken") == all_codes("whole")
    assert Store("broken").header["digest"] == Store("whole").header["digest"]
