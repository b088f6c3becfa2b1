"""Speed perturbation of a store."""

import numpy as np
import pytest
from support import cli, make_store, mpirun, run_commands, write

import hvdac
from hvdac import Store
from hvdac.store.overlap import overlap


def perturb(capsys, source, *flags, status=0):
    return cli(capsys, "features", "perturb", source, "--out", "more", *flags, status=status).err


def test_each_copy_has_its_speed_and_the_labels(capsys):
    tones = np.sin(2 * np.pi * np.arange(16000 * 70)[:, None] * [1000, 500] / 16000)
    write("audio/a.wav", tones / 4).with_suffix(".txt").write_text("two tones")
    source = Store(make_store("one", "audio", channels="keep", mel=20))
    perturb(capsys, "one", "--copies", 5)
    more = Store("more")
    prefixes = "sp0.96-", "sp0.98-", "", "sp1.02-", "sp1.04-"
    assert [*more.column("id")] == [f"{prefix}a.wav" for prefix in prefixes]
    assert np.array_equal(more.audio(2, mono=False), source.audio(0, mono=False))
    assert np.array_equal(more.mel(2), source.mel(0))
    for number, speed in enumerate([0.96, 0.98, 1, 1.02, 1.04]):
        audio, recording = more.audio(number, mono=False), more.recording(number)
        assert (recording.text, recording.group) == ("two tones", "audio")
        assert audio.shape[1] == pytest.approx(16000 * 70 / speed, abs=1)
        wanted = np.sin(2 * np.pi * np.arange(audio.shape[1]) * speed * [[1000], [500]] / 16000)
        assert abs(audio - wanted / 4)[:, 500:-500].max() < 1e-3
    assert overlap(source, more) == [(0, 2)]


def test_a_slower_segment_is_not_taken_for_the_next_one(capsys):
    write("long.wav", np.random.default_rng(0).normal(0, 0.1, 16000 * 12))
    for name, start, end in ("first", 0, 10), ("second", 10, 12):
        with open(f"{name}.csv", "w") as table:
            table.write(f"path,start,end\nlong.wav,{start},{end}\n")
        make_store(name, f"{name}.csv")
    perturb(capsys, "first")
    cli(capsys, "features", "perturb", "second", "--out", "others")
    assert len(more := Store("more")) == 8
    assert not overlap(Store("second"), more) and not overlap(Store("others"), more)


def test_it_replaces_no_other_store_unasked(capsys, store, corpus, weights):
    perturb(capsys, store, "--copies", 2)
    digest = Store("more").header["digest"]
    assert "up to date" in perturb(capsys, store, "--copies", 2)
    refusal = perturb(capsys, store, status=2)
    assert "copies was 2 and is now 8" in refusal and "--append" not in refusal
    assert "perturbed already" in perturb(capsys, "more", "--overwrite", status=2)
    for source in store, make_store("audio", corpus):
        command = "features", "perturb", source, "--out", "audio", "--overwrite"
        assert "never replaces" in cli(capsys, *command, status=2).err
    hvdac.tokenize(weights, store, "codes").close()
    assert "holds codes" in perturb(capsys, "codes", "--overwrite", status=2)
    with pytest.raises(hvdac.UserError, match="store of perturbed audio"):
        hvdac.extract(corpus, "more", sample_rate=16000, append=True)
    assert Store("more").header["digest"] == digest
    perturb(capsys, store, "--overwrite")
    assert len(Store("more")) == 8 * len(Store(store))


@pytest.mark.slow
def test_ranks_write_the_same_store(capsys):
    for seed in range(3):
        write(f"audio/{seed}.wav", np.random.default_rng(seed).normal(0, 0.1, 16000 * 21))
    perturb(capsys, make_store("one", "audio"), "--copies", 2)
    run_commands(mpirun(2), ["features", "perturb", "one", "--out", "ranks", "--copies", 2])
    assert Store("ranks").header["digest"] == Store("more").header["digest"]
