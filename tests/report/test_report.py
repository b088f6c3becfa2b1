import base64
import io
import json
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import soundfile
from support import MICRO, TOY, cli, logged, saved, sets, stock_model

from hvdac.report import plots
from hvdac.report.comparison import caveat
from hvdac.report.history import Curve, verdict

pytestmark = pytest.mark.slow


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_a_codecs_report_holds_all_that_it_shows_and_keeps_text_as_text(store, capsys):
    folder, start = "<script>r", "<iframe>$x^.pth"
    stock_model().save(start, package=False)
    flags = "--init", start, "--valid-every", 1, *sets(phases__discriminator=1)
    cli(capsys, "train", MICRO, "--train", store, "--valid", store, "--out", folder, *flags)
    cli(capsys, "report", folder)
    page = Page(f"{folder}/report.html")
    best = next(one for one in saved(folder) if one.best)
    assert best.step > 1
    titles = "Rate and distortion", "Codebook usage", "Where the time goes", "loss/mel"
    for text in (folder, start, f"Best (step {best.step})", f"{best.best:.4g}", *titles):
        assert text in page.text
    assert not {"script", "iframe", "link"} & {tag for tag, _ in page.tags}
    links = [own[key] for _, own in page.tags for key in ("src", "href") if key in own]
    assert len(links) > 20 and all(link.startswith("data:") for link in links)
    wavs = [base64.b64decode(own["src"].split(",")[1]) for tag, own in page.tags if tag == "audio"]
    assert len(set(wavs)) == 9  # three clips: the original, the start and the best
    assert {soundfile.info(io.BytesIO(wav)).samplerate for wav in wavs} == {16000}


@pytest.mark.parametrize("config", [TOY, MICRO], ids=["another task", "codec"])
def test_a_run_with_no_validation(config, store, capsys):
    cli(capsys, "train", config, "--train", store, "--out", "run", "--steps", 1)
    cli(capsys, "report", "run", "--out", "pages/one.html")
    assert "No validation" in Page("pages/one.html").text
    assert "holds no checkpoint" in cli(capsys, "report", "pages", status=2).err


@pytest.mark.parametrize(
    ("scores", "headline"),
    [
        ([6, 4], "Too early to tell"),
        ([6, 4, 3, 2.5, 2.2], "Still improving"),
        ([6, 4, 3, 2.5, 2.499], "Levelling off"),
        ([6, 4, 2.5, 2.51, 2.52], "No longer improving"),
        ([6, 4, 2.5, 2.7, 3], "Getting worse"),
        ([2, 4, 3, 2.5, 2.2], "No better than its start"),
    ],
)
@pytest.mark.parametrize("first_validation", [0, 9000])
def test_the_verdict(scores, headline, first_validation):
    steps = first_validation + 100 * np.arange(len(scores))
    assert verdict(Curve(steps, np.array(scores)))[1] == headline


def test_a_logarithmic_axis_has_plain_numbers():
    picture = plots.curve(Curve(np.arange(4), np.array([2000, 100, 10, 0.5])))
    svg = base64.b64decode(picture.split(",")[1]).decode()
    assert "<!-- 1000 -->" in svg and "$" not in svg


def test_a_finished_run_is_never_too_early_to_tell():
    found = verdict(Curve(np.array([0, 100]), np.array([4.0, 3.48])), 0, True)
    assert "13%" in " ".join(found[1:]) and "early" not in found[1]
    assert verdict(Curve(np.array([100]), np.array([4.0])), 0, True)[1] == "One validation"


def test_runs_side_by_side_and_a_saved_evaluation(store, capsys):
    names = "<script>a", "b"
    for name, width in zip(names, (8, 16), strict=True):
        flags = "--valid", store, "--out", name, "--steps", 2, *sets(model__decoder_dim=width)
        cli(capsys, "train", MICRO, "--train", store, *flags)
    command = "evaluate", "b", "opus:6", store, "--metric", "stoi", "--save", "--json"
    stoi = json.loads(cli(capsys, *command).out)["models"]["b"]["stoi"]
    cli(capsys, "report", "b")
    text = Page("b/report.html").text
    assert "opus:6" in text and f"{stoi:.3f}" in text and "decoder FLOP/s" in text
    assert text.index("tokens per second") < text.index("STOI") < text.index("efficiency")

    found = json.loads(cli(capsys, "compare", *names, "--json", "--out", "both.html").out)
    assert found["settings"] == {"model.decoder_dim": {names[0]: 8, "b": 16}}
    best = next(one for one in saved("b") if one.best)
    assert found["runs"]["b"]["best"]["score"] == pytest.approx(best.best, rel=1e-3)
    last = {"step": 2, "score": logged("b")[-1]["valid/mel_distance"]}
    assert found["runs"]["b"]["last"] == last
    assert found["runs"]["b"]["evaluation"]["stoi"] == stoi
    curve = found["runs"]["b"]["curves"]["valid/mel_distance"]
    assert curve["steps"] == [0, 2] and 0 == curve["seconds"][0] < curve["seconds"][1]
    page = Page("both.html")
    assert names[0] in page.text and "script" not in {tag for tag, _ in page.tags}
    wavs = [own["src"] for tag, own in page.tags if tag == "audio"]
    assert len(set(wavs)) == 9  # three clips: the original, and each run's best
    cli(capsys, "evaluate", names[0], store, "--metric", "stoi", "--save", "--limit", 1)
    printed = cli(capsys, "compare", *names)
    assert printed.out.splitlines()[2].count(f"{last['score']:.4f}") == 1 + (best.step == 2)
    assert "model.decoder_dim" in printed.out and "evaluated on different audio" in printed.err
    assert "given twice" in cli(capsys, "compare", "b", "./b", status=2).err


@pytest.mark.parametrize(
    ("key", "values", "compares"),
    [
        ("data.loudness_range", [None, [-36, -10]], False),
        ("model.audio_channels", [None, 2], False),
        ("model.audio_channels", [None, 1], True),
    ],
)
def test_scores_on_other_levels_or_channels_do_not_compare(key, values, compares):
    runs = {name: {"evaluation": None} for name in "ab"}
    summary = {"runs": runs, "settings": {key: dict(zip(runs, values, strict=True))}}
    assert (caveat(summary) is None) == compares
