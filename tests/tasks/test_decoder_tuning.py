"""Training a codec's own decoder from the codes that a store holds."""

import json
import shlex
from pathlib import Path

import families
import numpy as np
import published
import pytest
import safetensors.torch
import torch
from support import (
    LIGHT,
    MICRO,
    ROOT,
    cli,
    final_digest,
    logged,
    losses,
    make_store,
    mpirun,
    run_commands,
    speech,
    write,
)

import hvdac
from hvdac import Store, UserError
from hvdac.cluster.protocol import OneProcess
from hvdac.config.loading import load_config
from hvdac.engine import checkpoints
from hvdac.formats import own
from hvdac.formats.common import repository
from hvdac.formats.load import load_weights
from hvdac.formats.weights import Weights, build_codec
from hvdac.models.hub_codec import KINDS
from hvdac.runs.plan import make_context
from hvdac.tasks.codec import building
from hvdac.tasks.codec.freezing import keep_only_decoder
from hvdac.tasks.planner import Init

SMALL = {"batch_size": 3, "steps": 2, "log_every": 1, "device": "cpu", "compile": False}
SMALL |= {"precision": "fp32", "score": "mel_distance"}
SHORT = "data.seconds=0.2", "data.valid_seconds=0.3", "data.valid_clips=2"
SPECTRAL = (
    "model={type: spectral, stft_hop: 64, mel_bands: 16, width: 8, encoder_blocks: 1,"
    " decoder_blocks: 2, codebook_size: 16}"
)
FAMILIES = families.OPTIONS | {"dac": [], "spectral": [SPECTRAL]}
FAMILIES |= {"subclass": ["model.type=own_parts:Changed"]}


def speech_store(rate=16000, name="store", stereo=False):
    for number, seconds in enumerate([0.12, 0.5, 0.9, 1.3]):
        audio = speech(seconds * rate / 16000, number)
        write(f"in/{number}.wav", np.stack([audio, audio[::-1]], 1) if stereo else audio, rate)
    return Store(make_store(name, "in", sample_rate=rate, channels="keep" if stereo else "mix"))


def random_model(changes, path="model.safetensors", seed=0):
    settings = load_config(MICRO, changes).settings
    torch.manual_seed(seed)
    tensors = build_codec(settings.model, "").state_dict()
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    own.write(Weights(settings.model, tensors, settings.data.level_rule()), Path(path))
    return settings


def tune(*changes, init="model.safetensors", out="run", valid=None, **settings):
    stores = {"train": "store", "valid": valid}
    overrides = [*SHORT, *changes]
    hvdac.train(
        "decoder-tune", init=init, out=out, overrides=overrides, **stores, **SMALL | settings
    )


def task_for(*changes):
    config, store = load_config("decoder-tune", [*SHORT, *changes], **SMALL), Store("store")
    init = Init("model.safetensors", False, config.overridden, False)
    settings, start = config.planner.find_start(config.settings, init, None)
    settings, _ = config.planner.with_tracks(settings, start, [store], {})
    return config.task_class(settings, make_context(OneProcess(), config, [store], None), start)


def moved(before, after):
    return {name for name, tensor in before.items() if not torch.equal(tensor, after[name])}


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_an_excerpt_decodes_as_it_does_within_its_whole_recording(family, monkeypatch):
    settings = random_model(FAMILIES[family])
    speech_store(stereo=settings.is_stereo())
    store = hvdac.tokenize("model.safetensors", "store", track="codes")
    task = task_for("quantizer_dropout=0.7")
    codec, offsets = task.generator, set()
    if settings.model.get("noise"):  # which is drawn anew in training
        for layer in codec.modules():
            type(layer).__name__ == "NoiseInjection" and layer.linear.weight_g.zero_()
    for step in range(8):
        (batch,) = task._batches.split(task.batch(step))
        found = task._step._reconstruct(batch).audio
        for row in (batch.lengths == found.shape[2]).nonzero()[:, 0]:
            codes = torch.from_numpy(store.codes(int(batch.recordings[row]))).T[None]
            kept = int(batch.draws["codebooks"][row]) or None
            whole = codec.decode(codes[:, :kept])[0, :, batch.starts[row] :]
            torch.testing.assert_close(found[row], whole[:, : found.shape[2]], atol=1e-5, rtol=1e-4)
            offsets.add(int(batch.starts[row]))
    assert len(offsets) > 5


@pytest.mark.parametrize("family", [*FAMILIES, "griffin-lim", "example"])
@pytest.mark.slow
def test_only_the_decoder_learns_and_the_encoder_never_runs(family, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    others = {"griffin-lim": [SPECTRAL, "model.griffin_lim=2"]}
    others["example"] = ["model={type: 'fsq_codec:FsqCodec', width: 4}"]
    settings = random_model((FAMILIES | others)[family])
    speech_store(stereo=settings.is_stereo())
    hvdac.tokenize("model.safetensors", "store", track="codes")
    keep_only_decoder = building.keep_only_decoder

    def with_a_trap(codec):
        codec.encoder.register_forward_pre_hook(lambda *_: pytest.fail("the encoder has run"))
        keep_only_decoder(codec)

    monkeypatch.setattr(building, "keep_only_decoder", with_a_trap)
    tune()
    before, after = (load_weights(name).generator for name in ("model.safetensors", "run"))
    changed = moved(before, after)
    assert len(changed) > 3 and all(name.startswith("decoder.") for name in changed)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_a_codec_of_transformers_is_tuned_and_loads_in_its_stock_class(kind):
    import transformers

    original = published.small_hub_codec(kind)
    codec = hvdac.load(kind)
    store = speech_store(codec.sample_rate)
    codes = hvdac.tokenize(kind, "store", track="codes").codes(2)
    assert len(codes) == -(-store.lengths[2] // codec.module.hop_length)
    tune("optimizer.learning_rate=1e-3", "quantizer_dropout=0.5", init=kind, valid="store")
    hvdac.export("run", "tuned", format="transformers")

    before, after = (safetensors.torch.load_file(f"{x}/model.safetensors") for x in (kind, "tuned"))
    assert before.keys() == after.keys() and moved(before, after)
    assert json.loads(Path("tuned/config.json").read_text()) == json.loads(
        Path(kind, "config.json").read_text()
    )
    stock = transformers.AutoModel.from_pretrained("tuned")
    assert type(stock) is type(original)
    tuned = hvdac.load("tuned")
    np.testing.assert_array_equal(tuned.encode(store.audio(2), tuned.sample_rate).codes, codes)

    # Exactly what `decode` learns from has moved: none of it is frozen, and `encode` uses none.
    module = tuned.module.requires_grad_(True)
    module.decode(torch.from_numpy(codes).T[None]).square().sum().backward()
    used = {name for name, x in module.named_parameters() if x.grad is not None and x.grad.any()}
    changed = moved(*(load_weights(x).generator for x in (kind, "tuned")))
    assert {name for name in used - changed if "quantizer" not in name} == set()
    assert load_weights("tuned").encoder_digest() == load_weights(kind).encoder_digest()


@pytest.mark.slow
def test_a_codec_published_in_bf16_keeps_its_bytes():
    published.small_hub_codec("mimi").bfloat16().save_pretrained("narrow")
    speech_store(24000)
    hvdac.tokenize("narrow", "store", track="codes")
    tune(init="narrow")
    hvdac.export("run", "tuned")
    old, new = (safetensors.torch.load_file(f"{x}/model.safetensors") for x in ("narrow", "tuned"))
    for name in (name for name in old if name.startswith(("encoder", "downsample", "quantizer"))):
        assert new[name].dtype == torch.bfloat16 and torch.equal(new[name], old[name])


@pytest.mark.slow
def test_a_missing_or_foreign_track_is_refused_with_the_command_that_makes_it(capsys):
    random_model([]), random_model([], "other.safetensors", seed=1), speech_store()
    hvdac.tokenize("other.safetensors", "store", track="codes")
    with pytest.raises(UserError, match=r"codes of store was made by another model.*--overwrite"):
        tune("from_codes.track=codes")
    with pytest.raises(UserError, match="has no track of the codes of model") as caught:
        tune()
    cli(capsys, *shlex.split(str(caught.value).partition("with: hvdac")[2]), "--codebooks=2")
    tune(valid="store")
    assert {"usage/1", "valid/mel_distance_with/2"} <= logged("run")[-1].keys()
    assert "usage/2" not in logged("run")[-1]

    hvdac.tokenize("model.safetensors", "store", track="all")
    tune(valid="store", steps=3)  # which resumes on the track that it began with
    tune("from_codes.track=all", out="branch", branch="run", steps=4)
    assert "usage/2" in logged("branch")[-1]
    with pytest.raises(UserError, match=r"several tracks.*from_codes\.track=all"):
        tune(out="second")
    hvdac.tokenize("model.safetensors", "store", track="codes-2", overwrite=True)
    with pytest.raises(UserError, match="--tracks"):
        tune(valid="store", steps=4)
    write("in/new.wav", speech(1, 9))
    hvdac.extract("in", "store", sample_rate=16000, append=True, workers=1)
    with pytest.raises(UserError, match=r"only its first 4.*Run: hvdac features tokenize"):
        tune("from_codes.track=all", out="second")
    with pytest.raises(UserError, match="Name that with --init"):
        tune(init=None, out="second")


@pytest.mark.slow
def test_the_tuned_codec_takes_audio_as_the_original_does():
    random_model([]), speech_store(stereo=True)
    own.write(load_weights("model.safetensors")._replace(mono="first"), Path("model.safetensors"))
    store = hvdac.tokenize("model.safetensors", "store", track="codes")
    for change in ("mono=mix", "loudness=-20", "loudness_range=[-30, -10]"):
        with pytest.raises(UserError, match=f"With this data.{change.partition('=')[0]}, the"):
            tune(f"data.{change}")
    for steps in (1, 2):
        tune(steps=steps)
    with pytest.warns(UserWarning):
        codes = [
            hvdac.load(x).encode(store.audio(3, mono=False), 16000)
            for x in ("model.safetensors", "run")
        ]
    np.testing.assert_array_equal(codes[0].codes, codes[1].codes)

    hvdac.add_track("store", "mine", lambda number: store.audio(number)[::80], hop=80)
    with pytest.raises(UserError, match=r"holds no codes\. Name another as from_codes\.track\.$"):
        tune("from_codes.track=mine", out="other")
    with pytest.raises(UserError, match=r"by the rule mix, but data\.mono is first"):
        hvdac.train(MICRO, train=store, out="other", data={"tracks": ["mine"], "mono": "first"})


@pytest.mark.slow
def test_a_second_store_is_told_the_firsts_codebooks():
    random_model([]), speech_store(), speech_store(name="more")
    hvdac.tokenize("model.safetensors", "store", track="two", codebooks=2)
    with pytest.raises(UserError, match=r"more --track two --codebooks 2$"):
        hvdac.train("decoder-tune", init="model.safetensors", train=["store", "more"], out="run")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["dac", "spectral"])
def test_a_decoder_gains_a_higher_rate_for_the_same_codes(family):
    random_model(FAMILIES[family]), speech_store(48000)
    store = hvdac.tokenize("model.safetensors", "store", track="codes")
    with pytest.raises(UserError, match=r"--set from_codes\.output_rate=48000"):
        tune()
    for steps in (1, 2):
        tune("from_codes.output_rate=48000", valid="store", steps=steps)
    codec = hvdac.load("run")
    tokens = codec.encode(store.audio(3), 48000)
    np.testing.assert_array_equal(tokens.codes, store.codes(3))
    assert len(codec.decode(tokens.codes)) == 3 * codec.module.hop_length * len(tokens.codes)


@pytest.mark.parametrize("score", ["si_sdr", "stft_distance"])
@pytest.mark.slow
def test_the_best_is_by_the_score_and_never_worse_than_the_start(score, capsys):
    random_model([]), speech_store()
    hvdac.tokenize("model.safetensors", "store", track="codes")
    choose = max if score == "si_sdr" else min
    for out, rate in (("gentle", 0.003), ("wrecked", 30)):
        changes = f"optimizer.learning_rate={rate}", "loss.waveform=30"
        tune(*changes, out=out, valid="store", score=score, steps=6, valid_every=1)
        history = checkpoints.peek(checkpoints.choose(Path(out), "latest")).history
        scores = [line[f"valid/{score}"] for line in logged(out) if line[f"valid/{score}"]]
        start = float(Path(out, "train.log").read_text().split(f"Step 0: {score} ")[1].split()[0])
        assert history["best_score"] == pytest.approx(choose(start, *scores), abs=1e-4)
    cli(capsys, "report", "gentle")
    wanted = "Higher" if score == "si_sdr" else "Lower"
    assert f"{wanted} is better" in Path("gentle/report.html").read_text()
    with pytest.raises(UserError, match="No validation clip has a stoi"):
        tune(out="short", valid="store", score="stoi")


@pytest.mark.parametrize("family", ["dac", "snac"])
@pytest.mark.slow
def test_a_replayed_step_is_the_eager_one(family):
    random_model(FAMILIES[family]), speech_store()
    hvdac.tokenize("model.safetensors", "store", track="codes")
    for fast in (False, True):
        tune("quantizer_dropout=0.5", out=f"{fast}", fast_step=fast, steps=3)
    assert final_digest("True") == final_digest("False")


@pytest.mark.slow
def test_ranks_take_the_same_steps_and_resume_exactly():
    random_model(FAMILIES["snac"]), speech_store()
    hvdac.tokenize("model.safetensors", "store", track="codes")
    changes = *SHORT, *LIGHT, "phases={reconstruction: 0, discriminator: 1}"
    changes = *changes, "discriminator.periods=[]", "quantizer_dropout=0.5"
    changes = *changes, "optimizer.schedule=exponential"  # which does not depend on the length
    tune(*changes, out="one", steps=3, micro_batch=2)
    flags = [f"--set={one}" for one in (*changes, *(f"{k}={v}" for k, v in SMALL.items()))]
    command = "train", "decoder-tune", "--init=model.safetensors", "--train=store", *flags
    launches = ("three", 3), ("resumed", 2), ("resumed", 3)
    run_commands(mpirun(3), *((*command, f"--out={out}", f"--steps={n}") for out, n in launches))
    np.testing.assert_allclose(losses("three"), losses("one"), rtol=1e-3)
    assert final_digest("resumed") == final_digest("three")


@pytest.mark.slow
def test_the_long_preset_takes_adversarial_steps():
    random_model([]), speech_store()
    hvdac.tokenize("model.safetensors", "store", track="codes")
    changes = *SHORT, *LIGHT, "discriminator.periods=[]", "phases.discriminator=1"
    given = {"init": "model.safetensors", "train": "store", "overrides": changes}
    hvdac.train("decoder-tune-long", out="run", **given, **SMALL)
    assert ["gradient_norm/generator" in line for line in logged("run")] == [False, True]


@pytest.mark.slow
def test_the_real_mimi_keeps_its_bytes_and_its_tokens():
    import transformers

    original = repository.fetch("kyutai/mimi", "")
    store = speech_store(24000)
    codes = hvdac.tokenize(original, "store", track="codes", codebooks=8).codes(3)
    tune(init=original, batch_size=1)
    hvdac.export("run", "tuned", format="transformers")
    old, new = (
        safetensors.torch.load_file(Path(x, "model.safetensors")) for x in (original, "tuned")
    )
    parts = {name.partition(".")[0] for name in moved(old, new)}
    assert old.keys() == new.keys() and parts == {"decoder", "decoder_transformer", "upsample"}
    stock = transformers.MimiModel.from_pretrained("tuned")
    found = stock.encode(torch.from_numpy(store.audio(3))[None, None], num_quantizers=8)
    np.testing.assert_array_equal(found.audio_codes[0].T, codes)
    assert transformers.AutoFeatureExtractor.from_pretrained("tuned").sampling_rate == 24000


class Follows(hvdac.Loss):
    """Is zero if a track of each frame's first sample matches the audio."""

    def forward(self, output, batch):
        within = torch.arange(0, batch.audio.shape[2], 80) < batch.lengths[:, None]
        return ((batch.tracks["firsts"] - batch.audio[:, 0, ::80]) * within).abs().sum(1)


def test_a_users_loss_reads_a_users_track():
    store = speech_store()
    hvdac.add_track("store", "firsts", lambda number: store.audio(number)[::80], hop=80)
    settings = {"train": store, "loss": {"follows": {"type": Follows, "weight": 0}}}
    settings |= {"phases": {"reconstruction": None}, "micro_batch": 3}
    with pytest.raises(UserError, match=r"no track firsts\. Add it to data\.tracks"):
        hvdac.train(MICRO, out="without", **settings)
    with pytest.raises(UserError, match="at its own level, but the codec takes it at -20"):
        hvdac.train(MICRO, out="quiet", data={"tracks": ["firsts"], "loudness": -20}, **settings)
    for steps in (2, 4):
        hvdac.train(MICRO, out="run", data={"tracks": ["firsts"]}, steps=steps, **settings)
    assert [line["loss/follows"] for line in logged("run")] == [0] * 4
    assert hvdac.load("run").loudness is None


def test_only_the_decoder_of_a_users_class_learns_since_the_digest_covers_the_rest():
    class WithPost(hvdac.DAC):
        def decoder_parts(self):
            return ["decoder", "post"]

    codec = WithPost(hvdac.load(families.saved_model([])).module.config)
    codec.post = torch.nn.Conv1d(1, 1, 1)
    keep_only_decoder(codec)
    learning = {name.split(".")[0] for name, x in codec.named_parameters() if x.requires_grad}
    assert learning == {"decoder"}
