"""Learning from a teacher, on the output and into the tokens."""

import shlex
from pathlib import Path

import families
import numpy as np
import own_parts
import pytest
import safetensors.torch
import torch
from published import small_teacher
from support import (
    HVDAC,
    LIGHT,
    MICRO,
    cli,
    final_digest,
    final_state,
    logged,
    losses,
    make_store,
    make_task,
    mpirun,
    run,
    run_commands,
    speech,
    write,
)

import hvdac
from hvdac import Store, UserError
from hvdac.audio.signals import resample
from hvdac.engine import checkpoints
from hvdac.models.quantizer import ResidualQuantizer
from hvdac.models.resampler import Resampler
from hvdac.models.teachers import load_teacher

OWN = "loss.teacher={weight: 1, model: 'own_parts:Listener'}"
BOTH = OWN, "loss.distillation=1"
SPECTRAL = "model={type: spectral, stft_hop: 64, mel_bands: 16, width: 8, split_quantizer: true}"
FAMILIES = families.OPTIONS | {"dac": [], "spectral": [SPECTRAL]}


def speech_store(stereo=False, hop=100 / 3, seconds=(0.1, 0.5, 0.9)):
    """Its track `teacher` has random frames."""
    for number, length in enumerate(seconds):
        audio = speech(length, number)
        write(f"in/{number}.wav", np.stack([audio, audio[::-1]], 1) if stereo else audio)
    store = Store(make_store("store", "in", channels="keep" if stereo else "mix"))

    def frames(number):
        count = int(np.ceil(store.lengths[number] / hop))
        return np.random.default_rng(number).normal(size=(count, 6))

    return hop and hvdac.add_track("store", "teacher", frames, hop=hop, invariant=True)


def train(out, *changes, **settings):
    changes = "phases.reconstruction=null", *changes
    return hvdac.train(MICRO, train="store", out=out, overrides=changes, **settings)


def first_batch(task):
    [batch] = task._batches.split(task.batch(0))
    return task._step._reconstruct(batch), batch


@pytest.mark.parametrize("rate", [8000, 22050, 24000, 44100])
def test_differentiable_resampling_agrees_with_soxr(rate):
    audio = speech(rate / 16000)
    ours, theirs = (
        Resampler(rate, 16000)(torch.tensor(audio)[None])[0],
        resample(audio, rate, 16000),
    )
    assert np.linalg.norm(ours.numpy() - theirs) < 3e-3 * np.linalg.norm(theirs)


@pytest.mark.parametrize("family", FAMILIES)
def test_both_losses_reach_the_encoder_of_every_family(family):
    speech_store(stereo=family in ("stereo-vae", "channelwise"))
    task = make_task("store", *FAMILIES[family], *BOTH, "phases.reconstruction=null")
    output, batch = first_batch(task)
    for name, reaches_decoder in (("teacher", True), ("distillation", False)):
        task._optimizers["generator"].zero_grad()
        task._step.losses[name](output, batch).sum().backward(retain_graph=True)
        moved = {key.split(".")[0] for key, x in task.generator.named_parameters() if x.grad.any()}
        assert "encoder" in moved and ("decoder" in moved) == reaches_decoder
    if output.first_latents is not None and task.generator.scalable:
        alone = task.generator.quantizer.decode(output.codes[:, :1])
        torch.testing.assert_close(output.first_latents, alone)
    perfect = hvdac.CodecOutput(batch.audio, output.codes)
    assert not task._step.losses["teacher"](perfect, batch).any()


def test_a_split_quantizers_later_codes_do_not_depend_on_the_first_codebook():
    for split in (False, True):
        torch.manual_seed(0)
        quantizer, latents = ResidualQuantizer(8, 3, 16, 4, split=split), torch.randn(2, 8, 30)
        before = quantizer(latents)
        torch.testing.assert_close(quantizer.decode(before.codes), before.latents)
        quantizer.stages()[0].codebook.reset_parameters()
        assert torch.equal(quantizer(latents).codes[:, 1:], before.codes[:, 1:]) == split


@pytest.mark.parametrize("hop", [10, 20 / 3, 50])
def test_each_frame_of_codes_is_given_the_track_at_its_own_time(hop):
    """The track is a point that circles. The head is replaced by the right answer."""
    speech_store(hop=hop)
    store, turn = Store("store"), 2 * np.pi / 400

    def circling(number):
        angles = turn * hop * (np.arange(np.ceil(store.lengths[number] / hop)) + 0.5)
        return np.stack([np.cos(angles), np.sin(angles)], 1)

    hvdac.add_track("store", "teacher", circling, hop=hop, overwrite=True)
    task = make_task("store", "loss.distillation=1", "batch_size=8")
    (output, batch), loss = first_batch(task), task._step.losses["distillation"]
    assert batch.lengths.min() < batch.audio.shape[2]  # past which the track does not count
    distances = []
    for late in (0, 20):
        times = batch.starts[:, None] + 20 * torch.arange(output.codes.shape[2]) + 10 + late
        loss.head.forward = lambda _, x=turn * times: torch.stack([x.cos(), x.sin()], 2)
        distances.append(loss(output, batch))
    assert distances[0].max() < 0.02 < 0.04 < distances[1].min()


def test_teachers_stay_out_of_checkpoints_and_heads_out_of_exports(monkeypatch):
    speech_store()
    train("run", *BOTH, steps=2)
    saved = {name for name in final_state("run") if name.startswith("losses/")}
    assert saved and all(name.startswith("losses/named_distillation.head.") for name in saved)
    definition = checkpoints.peek(Path("run")).definition
    assert definition["teachers.teacher"] == load_teacher("own_parts:Listener").digest
    hvdac.export("run", "a.safetensors"), hvdac.export("run", "a.pth")
    exported = safetensors.torch.load_file("a.safetensors").keys()
    assert exported == hvdac.load("a.pth").module.state_dict().keys()
    train("tuned", *BOTH, init="run", steps=1, optimizer={"learning_rate": 1e-12})
    for name in saved:
        np.testing.assert_allclose(final_state("tuned")[name], final_state("run")[name], atol=1e-9)
    monkeypatch.setattr(torch.nn.BatchNorm1d, "reset_parameters", lambda x: x.weight.data.fill_(2))
    with pytest.raises(UserError, match=r"teachers\.teacher"):
        train("run", *BOTH, steps=3)


def test_a_decoder_is_taught_from_stored_codes():
    speech_store()
    train("first", steps=1)
    hvdac.tokenize("first", "store", track="codes")
    train("run", OWN, "loss.mel=0", "from_codes.track=auto", init="first", steps=2)
    assert logged("run")[-1]["loss/teacher"] > 0 < logged("run")[-1]["gradient_norm/generator"]
    for change in ("loss.distillation=1", "score=pnmi"):
        with pytest.raises(UserError, match="which this run keeps"):
            train("other", change, "from_codes.track=auto", init="first")


def test_what_cannot_teach_is_refused_before_the_first_step():
    store = speech_store()
    hvdac.add_track("store", "labels", lambda n: np.zeros(store.lengths[n], int), hop=1)
    for change, message in {
        "loss.distillation={weight: 1, track: labels}": "holds no vectors of floats",
        "loss.teacher={weight: 1, model: 'own_parts:Listener', layers: [2]}": "layers 0 to 1",
        "loss.teacher={weight: 1, model: 'torch.nn:Identity'}": "has no sample_rate",
        "loss.teacher={weight: 1, model: 'torch.nn:Linear'}": "needs arguments",
        "loss.teacher={weight: 1, model: 'own_parts:Deaf'}": "passes no gradient",
        "loss.teacher={weight: 1, model: 'own_parts:Listener', track: teacher}": "gives 200 of",
        "loss.teacher={weight: 1, model: 'os:system'}": "no subclass of torch.nn.Module",
    }.items():
        with pytest.raises(UserError, match=message):
            train("run", change)
    with pytest.raises(UserError, match="which this run keeps"):
        train("run", "loss.distillation=1", "freeze=[encoder, quantizer]")
    assert not Path("run/metrics.jsonl").exists()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["whisper", "wav2vec2"])
def test_a_hub_teacher_hears_the_original_or_reads_its_track(kind, capsys):
    small_teacher(kind, 30), speech_store(seconds=[0.2, 0.2])
    taught = f"loss.teacher={{weight: 1, model: {kind}, layers: [1]}}", "data.seconds=0.2"
    taught = *taught, "data.loudness=-23"
    with pytest.raises(UserError, match="Make one with: hvdac") as refusal:
        train("run", *taught, "loss.teacher.track=heard")
    cli(capsys, *shlex.split(str(refusal.value).partition("with: hvdac")[2]))
    # Each excerpt is a whole recording, so the teacher hears in it just what the track holds.
    task = make_task("store", *taught, "loss.teacher.track=heard")
    output, batch = first_batch(task)
    live = make_task("store", *taught)._step.losses["teacher"]
    torch.testing.assert_close(
        task._step.losses["teacher"](output, batch), live(output, batch), rtol=2e-3, atol=0
    )
    with pytest.raises(UserError, match="does not hold layer 2"):
        train("run", *taught, "loss.teacher={track: heard, layers: [2]}")
    train("run", *taught, steps=1)
    Path(kind).rename("moved")
    assert train("run", *taught, "loss.teacher.model=moved", steps=2).step == 2


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["whisper", "wav2vec2"])
def test_a_replayed_step_is_the_eager_one(kind):
    small_teacher(kind, 30), speech_store()
    changes = f"loss.teacher={{weight: 1, model: {kind}, layers: [0, 2]}}", "loss.distillation=1"
    for fast in (False, True):
        train(f"{fast}", *changes, fast_step=fast, steps=3)
    assert final_digest("True") == final_digest("False")


@pytest.mark.slow
def test_ranks_take_the_same_steps_and_resume_exactly():
    speech_store()
    changes = *BOTH, *LIGHT, "phases.reconstruction=1", "model={type: rvq, split_quantizer: true}"
    train("one", *changes, steps=3, micro_batch=3)
    command = "train", MICRO, "--train=store", *(f"--set={one}" for one in changes)
    launches = ("two", 3), ("resumed", 2), ("resumed", 3)
    commands = ((*command, f"--out={out}", f"--steps={n}") for out, n in launches)
    run_commands(mpirun(2), *commands, env={"PYTHONPATH": str(Path(own_parts.__file__).parent)})
    np.testing.assert_allclose(losses("two"), losses("one"), rtol=1e-3)
    assert final_digest("resumed") == final_digest("two")


@pytest.mark.slow
def test_a_node_with_no_network_is_told_how_to_get_the_teacher(tmp_path):
    speech_store()
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    command = "train", "tiny-taught", "--train=store", "--out=run"
    said = run(*HVDAC, *command, env=offline, status=2)
    assert "teacher openai/whisper-tiny cannot be loaded" in said and "`hf download`" in said
    assert not Path("run/metrics.jsonl").exists()


@pytest.mark.parametrize("invariant", [False, True])
def test_the_step_levels_and_shifts_only_what_no_track_depends_on(invariant):
    store = speech_store()
    hvdac.add_track(store, "own", lambda n: np.zeros(store.lengths[n]), hop=1, invariant=invariant)
    batch = first_batch(make_task("store", "data.tracks=[own]"))[1]
    stored = store.audio(int(batch.recordings[0]), int(batch.starts[0]))[:1000]
    assert np.array_equal(batch.audio[0, 0, :1000], stored) != invariant


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("data.loudness_range=[-30, -12]", "takes it at its own level. .* with --keep-level"),
        ("model={type: rvq, audio_channels: 2}", "levelled as mono, .* with --keep-level"),
    ],
)
def test_a_levelled_track_is_refused_where_the_codec_would_learn_another_level(change, message):
    speech_store(stereo=True, hop=None)
    small_teacher("whisper", 1)
    hvdac.embed("whisper", "store", track="teacher").close()
    with pytest.raises(UserError, match=message):
        train("run", change, "loss.distillation=1", steps=1)
    hvdac.embed("whisper", "store", track="teacher", keep_level=True, overwrite=True).close()
    train("run", change, "loss.distillation=1", steps=1)
    assert hvdac.load("run").loudness is None
