"""Tokens as bytes, and .hvc files."""

import dataclasses
import math
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import soundfile
from families import CAUSAL_SPECTRAL, OPTIONS, duet, saved_model
from hypothesis import given
from hypothesis import strategies as st
from support import cli, make_store, speech, write

import hvdac
from hvdac import Tokens, UserError
from hvdac.codec.bitstream import Vocabulary, from_bytes

TWO_BOOKS = Vocabulary("a1b2c3d4ff", 16000, 1, 320, 2, 2, (16, 5), (2, 1))
KNOWN = Tokens(np.array([[1, 4], [1, 0], [15, 2], [15, 3]]), 8000, (600,), 0.5, TWO_BOOKS)


def sealed(body):
    return body + struct.pack("<I", zlib.crc32(body))


def test_the_bytes_are_as_the_manual_lays_them_out():
    header = b"HVC\1\xa1\xb2\xc3\xd4" + b"\xc0\x3e\0\xd8\4\4\2" + b"\0\0\0\x3f"
    bits = f"{1:04b}{15:04b}{4 * 125 + 0 * 25 + 2 * 5 + 3:010b}000000"
    assert KNOWN.to_bytes() == sealed(header + int(bits, 2).to_bytes(3))


@given(st.lists(st.integers(2, 65536), min_size=1, max_size=5), st.integers(1, 300), st.integers(0))
def test_any_codes_come_back_in_nearly_their_nominal_bits(sizes, frames, seed):
    own = Vocabulary("00" * 4, 16000, 1, 320, 1, len(sizes), tuple(sizes), (1,) * len(sizes))
    codes = np.random.default_rng(seed).integers(0, sizes, (frames, len(sizes)))
    codes[0] = np.array(sizes) - 1
    data = Tokens(codes, 16000, (320 * frames,), 1.0, own).to_bytes()
    found = from_bytes(data, own).codes
    assert found.dtype == np.int64 and np.array_equal(found, codes)
    assert len(data) <= 25 + 1.02 * frames * sum(map(math.log2, sizes)) / 8


def test_five_seconds_of_snac_are_within_5_percent_of_their_bitrate():
    snac = Vocabulary("00" * 4, 24000, 1, 512, 4, 3, (4096,) * 3, (4, 2, 1))
    data = Tokens(np.zeros((236, 3), int), 24000, (120000,), 1.0, snac).to_bytes()
    assert len(data) < 1.05 * 5 * 24000 / 512 * 12 * 1.75 / 8


def test_every_cut_and_every_flipped_bit_is_refused():
    data = KNOWN.to_bytes()
    flipped = (
        (int.from_bytes(data) ^ 1 << bit).to_bytes(len(data)) for bit in range(8 * len(data))
    )
    for damaged in (*(data[:n] for n in range(len(data))), data + b"\0", *flipped):
        with pytest.raises(UserError, match=r"damaged|no \.hvc"):
            from_bytes(damaged, TWO_BOOKS)


@pytest.mark.parametrize("own", [TWO_BOOKS, TWO_BOOKS._replace(sizes=(), strides=())])
def test_mutated_bytes_with_a_right_checksum_are_refused_or_can_be_written_again(own):
    tokens = dataclasses.replace(
        KNOWN, _vocabulary=own, codes=KNOWN.codes if own.sizes else KNOWN.codes / 2
    )
    body, random, refused = tokens.to_bytes()[:-4], np.random.default_rng(0), 0
    for _ in range(3000):
        start, cut = random.integers(3, len(body)), random.integers(3)
        new = random.choice([0, 1, 2, 0x7F, 0x80, 0xFF], random.choice([0, 1, 1, 2, 9])).tolist()
        try:
            found = from_bytes(sealed(body[:start] + bytes(new) + body[start + cut :]), own)
        except UserError:
            refused += 1
        else:
            assert np.array_equal(from_bytes(found.to_bytes(), own).codes, found.codes)
    assert 500 < refused < 2900


def test_a_header_that_claims_too_much_is_refused_by_its_size():
    huge = b"\x80" * 6 + b"\1"  # 2**42
    start, end = b"HVC\1\xa1\xb2\xc3\xd4\0\0", b"\2\0\0\0\x3f\0\0\0"
    with pytest.raises(UserError, match="4 frames for 4,398,046,511,104 samples"):
        from_bytes(sealed(start + huge + b"\4" + end), TWO_BOOKS)
    with pytest.raises(UserError, match="3 bytes of codes, where its header claims"):
        from_bytes(sealed(start + b"\x80" * 6 + b"\xc0\2" + huge + end), TWO_BOOKS)


@pytest.mark.parametrize(
    "change", [{"codes": KNOWN.codes + 1}, {"codes": KNOWN.codes[:2]}, {"_vocabulary": None}]
)
def test_tokens_that_would_not_come_back_are_not_written(change):
    with pytest.raises(UserError, match="These Tokens"):
        dataclasses.replace(KNOWN, **change).to_bytes()


@pytest.mark.parametrize("changes", [[], CAUSAL_SPECTRAL, *OPTIONS.values()])
def test_the_commands_and_python_give_the_same_bytes_and_audio(changes, capsys):
    codec = hvdac.load(model := saved_model(changes))
    audio = 0.1 * (duet(0.31, rate=22050) if codec.channels == 2 else speech(0.31))
    write("in/deep/a.b.wav", audio.T, 22050, subtype="FLOAT")
    write("in/blip.wav", audio.T[:1], 48000, subtype="FLOAT")
    cli(capsys, "encode", model, "in", "--out", "coded")
    cli(capsys, "decode", model, "coded", "--out", "out")
    data, tokens = Path("coded/deep/a.b.hvc").read_bytes(), codec.encode(audio, 22050)
    assert data == tokens.to_bytes()
    wanted = codec.decode(tokens)
    assert np.array_equal(codec.decode(codec.from_bytes(data)), wanted)
    np.testing.assert_allclose(soundfile.read("out/deep/a.b.wav")[0].T, wanted, atol=1e-4)
    assert soundfile.info("out/blip.wav").frames == 1


def test_fewer_codebooks_and_mixed_channels_and_what_is_refused(capsys):
    model, other = saved_model([]), saved_model([], "other.safetensors", seed=1)
    write("a.wav", duet(0.5).T, subtype="FLOAT")
    said = cli(capsys, "encode", model, "a.wav", "--out", ".", "--codebooks=2").err
    assert "the 2 channels of a.wav are averaged" in said
    codec = hvdac.load(model)
    with pytest.warns(UserWarning, match="averaged"):
        wanted = codec.encode(duet(0.5), 16000).codes[:, :2]
    assert np.array_equal(codec.from_bytes(Path("a.hvc").read_bytes()).codes, wanted)
    tokens = codec.from_bytes(Path("a.hvc").read_bytes())
    with pytest.raises(UserError, match="from another encoder"):
        hvdac.load(other).decode([tokens])
    assert hvdac.load(other).decode(tokens.codes).size
    hvdac.tokenize(model, make_store("store", "a.wav"), "codes", codebooks=2).close()
    for arguments, message in (
        ((model, "codes", "--out", "out", "--codebooks=3"), "codes has only 2 codebooks"),
        ((other, "a.hvc", "--out", "out"), "a.hvc is from the encoder"),
        ((model, "a.wav", "--out", "out"), "a.wav is no .hvc file"),
        ((model, "b.hvc", "--out", "out"), "b.hvc"),
        ((model, "a.hvc", "--out", "out", "--codebooks=3"), "only 2 codebooks"),
        ((model, "a.hvc", "--out", "."), "a.wav exists, and is not decoded audio"),
    ):
        assert message in cli(capsys, "decode", *arguments, status=2).err
    assert not any(Path("out").glob("*"))
