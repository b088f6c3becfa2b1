"""hvdac from Python: the workflows, and a loaded codec."""

import os
import signal
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from dac import DAC
from support import MICRO, ROOT, TOY, cli, make_store, mpirun, run, voice, write, write_manifest

import hvdac
from hvdac import UserError
from hvdac.audio.loudness import loudness
from hvdac.codec import inference


@pytest.fixture(scope="module")
def codec(weights):
    return hvdac.load(weights)


@pytest.mark.slow
def test_the_workflows_leave_the_process_as_they_found_it(corpus):
    def settings():
        handlers = [signal.getsignal(one) for one in (signal.SIGINT, signal.SIGTERM)]
        torchs = torch.get_num_threads(), torch.get_rng_state().tolist(), torch.is_grad_enabled()
        return handlers, torchs, list(sys.path), os.getcwd(), torch.backends.cudnn.allow_tf32

    before, environment = settings(), dict(os.environ)
    config = {"base": MICRO, "loss": {"own": {"type": "own_parts:Located", "weight": 0}}}
    with hvdac.extract([corpus / "low"], "corpus", sample_rate=16000) as store:
        outcome = hvdac.train(config, train=store, valid="corpus", out="run", steps=2, threads=2)
        assert (outcome.step, outcome.finished) == (2, True)
        with hvdac.tokenize("run", store, out="codes") as codes:
            assert len(codes) == len(store)
        assert hvdac.evaluate("run", store, metrics=["si_sdr"], checkpoint=2)["step"] == 2
    assert hvdac.load(hvdac.export("run", "weights.pth")).bitrate == 9600
    assert settings() == before
    assert {key: os.environ[key] for key in environment} == environment


def test_the_functions_check_what_the_commands_check(store, weights):
    for call, message in [
        (lambda: hvdac.train(TOY, train=store, out="run", stepz=1), "Did you mean steps?"),
        (lambda: hvdac.train(TOY, train=store, out="run", steps=0), "steps is 0"),
        (lambda: hvdac.train(TOY, train=[], out="run"), "nothing to train on"),
        (lambda: hvdac.train(TOY, train=store, out="run", init=weights), "takes a codec"),
        (lambda: hvdac.train(TOY, train=store, out="run", patience=2), "--valid"),
        (lambda: hvdac.evaluate(weights, store, metrics=["snr"]), "no metric 'snr'"),
        (lambda: hvdac.evaluate(weights, store, codebooks=[0]), "has 3 codebooks"),
        (lambda: hvdac.evaluate(weights, store, limit=0), "limit is 0"),
        (lambda: hvdac.tokenize(weights, store, "codes", device="tpu"), "device is 'tpu'"),
        (lambda: hvdac.export(weights, "out", format="mp3"), "no format 'mp3'"),
        (lambda: hvdac.export(weights, "out", sample_rate=8000), "model for 16000 Hz"),
        (lambda: hvdac.load("nowhere"), "does not exist"),
        (lambda: hvdac.load(weights, trust="no_such_module"), "cannot be imported"),
    ]:
        with pytest.raises(UserError, match=message):
            call()
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_one_script_runs_every_workflow_under_a_launcher(corpus):
    Path("all.py").write_text(f"""
import sys, hvdac
store = hvdac.extract({str(corpus / "low")!r}, "corpus", sample_rate=16000)
hvdac.train({str(MICRO)!r}, train=store, out="run", steps=1)
with hvdac.joined() as cluster:
    hvdac.train({str(MICRO)!r}, train=store, out="run", steps=2)
    codes = hvdac.tokenize("run", store, out="codes")
    step = hvdac.evaluate("run", store, metrics=["si_sdr"])["step"]
    codec = hvdac.load(hvdac.export("run", "weights.pth"))
    sys.stdout.write(f"Rank {{cluster.rank}} has {{len(codes)}}, {{step}}, {{codec.bitrate}}.\\n")
    sys.exit(0)
""")
    said = run(*mpirun(2), sys.executable, "all.py")
    assert "Rank 0 has 5, 2, 9600.0." in said and "Rank 1 has 5, 2, 9600.0." in said
    assert "Traceback" not in said and "from step 1 on 2 ranks" in said


@pytest.mark.parametrize(
    ("statement", "status", "message"),
    [("sys.exit(3)", 3, "status 3"), ("raise PermissionError(13, 'Denied', 'a')", 2, "a: Denied")],
)
@pytest.mark.slow
def test_a_job_ends_with_the_status_of_one_process(statement, status, message):
    code = f"import sys, hvdac\nwith hvdac.joined(horovod=False):\n    {statement}"
    said = run(*mpirun(2), sys.executable, "-c", code, status=status)
    assert said.count(message) == 1 and "Traceback" not in said


@pytest.mark.parametrize("rate", [16000, 44100])
@pytest.mark.parametrize("channels", [1, 2])
def test_encode_gives_the_token_stores_codes_at_the_runs_own_loudness(rate, channels, store):
    hvdac.train(MICRO, train=store, out="run", steps=1, data={"loudness": -23})
    audio = 0.2 * np.stack([voice(4.5, rate, 200 + 90 * i) for i in range(channels)])
    write("in/a.wav", audio.T, rate, subtype="FLOAT")
    stored = hvdac.tokenize("run", make_store("audio", "in"), "codes")
    assert stored.header["codes"]["loudness"] == -23
    exported = hvdac.export("run", "w.pth") if channels == 1 else "run"
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        tokens = hvdac.load(exported).encode(torch.from_numpy(audio), rate)
    assert any("averaged" in str(one.message) for one in warned) == (channels == 2)
    np.testing.assert_array_equal(tokens.codes, stored.codes(0))
    assert tokens.gain == stored.column("gain")[0]
    assert loudness(audio.mean(0) * tokens.gain, rate) == pytest.approx(-23, abs=0.3)


def test_an_export_says_how_to_level_and_remembers_it(store, capsys):
    hvdac.train(MICRO, train=store, out="run", steps=1, data={"loudness": -23})
    said = cli(capsys, "export", "run", "--format", "transformers", "--out", "folder").err
    assert "-23 LUFS" in said and hvdac.load("folder").loudness == -23


@torch.no_grad()
def test_decode_is_the_packages_with_any_number_of_codebooks(codec, weights, monkeypatch):
    monkeypatch.setattr(inference, "_CHUNK_SECONDS", 0.1)
    model, tokens = DAC.load(weights).eval(), codec.encode(0.1 * voice(1.003), 16000)
    assert tokens.codes.shape == (803, 3) and tokens.gain > 5
    assert (codec.sample_rate, codec.frame_rate, codec.codebook_sizes) == (16000, 800, (16,) * 3)
    for kept in (1, 3):
        codes = torch.from_numpy(tokens.codes.T[None, :kept])
        wanted = model.decode(model.quantizer.from_codes(codes)[0])[0, 0, :16048].numpy()
        found = codec.decode(tokens, codebooks=kept)
        np.testing.assert_allclose(found * tokens.gain, wanted, atol=1e-4)
        for bare in (tokens.codes[:, :kept], codes[0].T, tokens.codes[:, :kept].tolist()):
            np.testing.assert_allclose(codec.decode(bare)[:16048], wanted, atol=1e-4)


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
@pytest.mark.parametrize("shape", [(1,), (20,), (1, 4000), (4001,)], ids=str)
def test_decode_gives_the_original_length(codec, rate, shape):
    audio = voice(1)[: shape[-1]].reshape(shape)
    decoded = codec.decode(codec.encode(audio, rate))
    assert decoded.shape == shape and decoded.dtype == np.float32


def test_a_batch_gives_what_its_recordings_give_alone(codec):
    recordings = [voice(0.2), voice(0.3, pitch=300)]
    batch = codec.encode(recordings, 16000)
    for tokens, audio, decoded in zip(batch, recordings, codec.decode(batch), strict=True):
        np.testing.assert_array_equal(tokens.codes, codec.encode(audio, 16000).codes)
        np.testing.assert_allclose(decoded, codec.decode(tokens), 0, 1e-5)  # a batch's rounding
    stacked = codec.encode(torch.from_numpy(np.stack([recordings[0]] * 2))[:, None], 16000)
    assert [one.shape for one in codec.decode(np.stack([t.codes for t in stacked]))] == [
        (3200,)
    ] * 2


def test_wrong_audio_or_codes_are_named(codec):
    for call, message in [
        (lambda: codec.encode(np.zeros((900, 2)), 16000), "needs a `.T`"),
        (lambda: codec.encode(np.zeros(900, np.int16), 16000), "floating-point"),
        (lambda: codec.encode(np.zeros(0), 16000), r"shape \[0\]"),
        (lambda: codec.encode(np.full(9, np.nan), 16000), "not finite"),
        (lambda: codec.encode(np.zeros(9), 16), "in Hz"),
        (lambda: codec.decode(np.zeros((3, 50), int)), r"\[frames, codebooks\]"),
        (lambda: codec.decode(np.zeros((50, 3))), "integers"),
        (lambda: codec.decode(np.array([[0, 0, 0], [0, 16, 0]])), "Frame 1 .* codebook 1"),
        (lambda: codec.decode(np.zeros((5, 2), int), codebooks=3), "only 2 codebooks"),
    ]:
        with pytest.raises(UserError, match=message):
            call()


def test_the_decode_command_writes_each_recording_and_refuses_another_encoder(
    codec, weights, capsys
):
    sounds = [0.05 * voice(0.3), voice(0.5)]
    audio = make_store("audio", write_manifest("in", ["a", "b"], sounds))
    hvdac.tokenize(weights, audio, "codes")
    cli(capsys, "decode", weights, "codes", "--out", "out", "--codebooks", 2)
    for number in range(2):
        wanted = codec.decode(codec.encode(hvdac.Store(audio).audio(number), 16000), codebooks=2)
        np.testing.assert_allclose(soundfile.read(f"out/{number}.wav")[0], wanted, atol=1e-6)
    hvdac.train(MICRO, train=audio, out="run", steps=1)
    for arguments, message in [
        (("run", "codes", "--out", "other"), "another encoder"),
        ((weights, audio, "--out", "other"), "is no token store"),
        ((weights, "codes", "--out", "in"), "is an input"),
    ]:
        assert message in cli(capsys, "decode", *arguments, status=2).err


@pytest.mark.slow
def test_the_language_model_example_learns_and_decodes_its_sample(weights, store):
    hvdac.tokenize(weights, store, "codes")
    script = ROOT / "examples/language_model.py"
    flags = "--steps", 30, "--frames", 8, "--seconds", 0.1
    said = run(sys.executable, script, weights, "codes", "sample.wav", *flags)
    first, last = (float(line.split()[2]) for line in said.splitlines() if line.startswith("Step"))
    assert last < 0.8 * first and soundfile.info("sample.wav").frames == 1600
