"""Finds the tracks that a codec's run learns from, and refuses those that would mislead it."""

import dataclasses
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from hvdac.audio.loudness import UNLEVELLED, describe_rule
from hvdac.formats.weights import Origin
from hvdac.models import hub_codec
from hvdac.models.spectral import new_decoder
from hvdac.models.teachers import DEFAULT_TEACHER
from hvdac.sampling.sampler import Sampling
from hvdac.store.store import Store, check_complete, open_track
from hvdac.store.tracks import track_folders
from hvdac.tasks.codec.config import CodecConfig
from hvdac.tasks.codec.starting import with_loudness
from hvdac.util.errors import UserError

_SHARED = "kind", "hop", "shape", "loudness", "invariant"  # by the tracks of a name in all stores


def with_tracks(
    config: CodecConfig, origin: Origin | None, train: Sequence[Store], saved: Mapping[str, Any]
) -> tuple[CodecConfig, dict[str, Any]]:
    """Returns the config with its track of codes named, and what identifies the run's tracks.

    `saved` is the definition of the checkpoint that the run carries on from, if there is one.
    """
    names = list(config.sampling().tracks)
    for store in train:
        _check_embedded(config, store)
    if name := config.from_codes.track:
        assert origin
        if name == "auto":
            name = saved.get("from_codes.track") or _find_codes(config, origin, train[0])
        from_codes = dataclasses.replace(config.from_codes, track=name)
        config, names = dataclasses.replace(config, from_codes=from_codes), [name, *names]
        for store in train:
            _check_codes(config, origin, store, name, train[0].tracks().get(name, {}))
    if not names:
        return config, {}
    made = {}
    for name in names:
        for store in train:
            check_complete(store, name)
        made[name] = [store.tracks()[name] for store in train]
        _check_alike(name, made[name], train)
        for store, own in zip(train, made[name], strict=True):
            _check_channels(config, store, name, own)
    ids = {name: [one.get("id", one["kind"]) for one in own] for name, own in made.items()}
    exact = {name: own[0]["loudness"] for name, own in made.items() if not own[0]["invariant"]}
    return _at_their_level(config, origin, exact), {"--tracks": ids}


def _check_embedded(config: CodecConfig, store: Store) -> None:
    """Gives the command that makes a teacher's track, if a built-in loss would miss it."""
    losses = config.loss_parts()
    teachers = (part.config.model for part in losses.values() if part.name == "teacher")
    usual = next((one for one in teachers if ":" not in one), DEFAULT_TEACHER)
    for loss, part in losses.items():
        name = getattr(part.config, "track", None) if ":" not in part.name else None
        model = getattr(part.config, "model", usual)
        if name and ":" not in model and name not in {*store.tracks(), *track_folders(store.path)}:
            words = ["hvdac", "features", "embed", model, str(store.path), "--track", name]
            words += [f"--layer={layer}" for layer in getattr(part.config, "layers", ())]
            if config.data.loudness_range or config.is_stereo():
                words.append("--keep-level")
            elif config.data.loudness != Sampling.loudness:
                words.append(f"--loudness={config.data.loudness:g}")
            raise UserError(
                f"{store.path} has no track {name}, which loss.{loss} needs. Make one with: "
                f"{shlex.join(words)}"
            )


def _find_codes(config: CodecConfig, origin: Origin, store: Store) -> str:
    found = [name for name, made in store.tracks().items() if not _misfit(config, origin, made)]
    if len(found) > 1:
        raise UserError(
            f"{store.path} has several tracks of the codes of {origin.source}: {', '.join(found)}. "
            f"Choose one, as in --set from_codes.track={found[0]}."
        )
    if not found:
        taken = store.tracks()
        for name in sorted(track_folders(store.path).keys() - taken.keys()):
            open_track(store, name)  # which says that it is unfinished
        names = ("codes", *(f"codes-{n}" for n in range(2, len(taken) + 3)))
        name = next(name for name in names if name not in taken)
        others = "".join(
            f" Its track {name} {_misfit(config, origin, made)}."
            for name, made in taken.items()
            if made["kind"] == "codes"
        )
        raise UserError(
            f"{store.path} has no track of the codes of {origin.source}.{others} Make one with: "
            f"{_command(config, origin, store, name)}"
        )
    return found[0]


def _check_codes(
    config: CodecConfig, origin: Origin, store: Store, name: str, first: Mapping[str, Any]
) -> None:
    """Refuses a store without the codec's codes. `first` is that track of the first store."""
    command = _command(config, origin, store, name)
    if first.get("codebooks") and not _misfit(config, origin, first):
        command += f" --codebooks {first['codebooks']}"
    if name not in (made := store.tracks()):
        if name in track_folders(store.path):
            open_track(store, name)
        raise UserError(f"{store.path} has no track {name}. Make it with: {command}")
    if made[name]["kind"] != "codes":
        raise UserError(
            f"The track {name} of {store.path} holds no codes. Name another as from_codes.track."
        )
    if problem := _misfit(config, origin, made[name]):
        raise UserError(
            f"The track {name} of {store.path} {problem}. Name another as from_codes.track, or "
            f"replace it with: {command} --overwrite"
        )


def _misfit(config: CodecConfig, origin: Origin, made: Mapping[str, Any]) -> str | None:
    """Says why a track does not hold the codes that the run's codec gives, if it does not."""
    if made.get("encoder") != origin.encoder:
        return f"was made by another model than {origin.source}"
    if made["loudness"] != (None if config.data.loudness_range else config.data.loudness):
        rule = describe_rule(config.data.level_rule())
        return f"is of audio at {_level(made['loudness'])}, where the run's is at {rule}"
    if config.model["type"] == new_decoder.TYPE:
        most = config.model["n_codebooks"]
        if made["codebooks"] > most:
            return f"has {made['codebooks']} codebooks, and the decoder takes {most}"
    return None


def _command(config: CodecConfig, origin: Origin, store: Store, name: str) -> str:
    words = ["hvdac", "features", "tokenize", origin.source, str(store.path), "--track", name]
    module, is_class, _ = config.model["type"].partition(":")
    is_users = is_class and config.model["type"] != hub_codec.TYPE
    return shlex.join([*words, "--trust", module] if is_users else words)


def _check_alike(name: str, made: Sequence[Mapping[str, Any]], train: Sequence[Store]) -> None:
    for store, own in zip(train, made, strict=True):
        keys = (*_SHARED, *(("model", "layer") if own["kind"] == "teacher" else ("encoder",)))
        if odd := [key for key in keys if own.get(key) != made[0].get(key)]:
            raise UserError(
                f"The tracks {name} of {train[0].path} and {store.path} differ in their {odd[0]}. "
                "Make one again with --overwrite, as the other was made."
            )


def _check_channels(config: CodecConfig, store: Store, name: str, made: Mapping[str, Any]) -> None:
    """Refuses channels that the excerpts cannot have, since they are the track's audio."""
    is_levelled = made["loudness"] is not None and not made["invariant"]
    if config.is_stereo() and is_levelled and name != config.from_codes.track:
        raise UserError(
            f"The track {name} of {store.path} was levelled as mono, so the excerpts of a stereo "
            "codec would be too loud. Make it again with --keep-level and --overwrite."
        )
    has_choice = store.header["channels"] == "keep" and not (
        config.is_stereo() or made["invariant"]
    )
    rule = made.get("mono", "mix")
    if has_choice and (rule == "mix") != (config.data.mono == "mix"):
        raise UserError(
            f"The track {name} of {store.path} was made from its channels by the rule {rule}, but "
            f"data.mono is {config.data.mono}. Make them agree, or extract with --channels split."
        )


def _at_their_level(
    config: CodecConfig, origin: Origin | None, levels: Mapping[str, float | None]
) -> CodecConfig:
    """Gives a new codec the level that its tracks were made at, since its excerpts will have it."""
    if len(set(levels.values())) > 1:
        found = ", and ".join(f"{name} at {_level(level)}" for name, level in levels.items())
        raise UserError(
            f"The tracks were made from audio at different levels: {found}. Make one again with "
            "--overwrite, and with --keep-level if another is at its own level."
        )
    wanted = None if config.data.loudness_range else config.data.loudness
    for name, level in levels.items():
        if level == wanted:
            break
        if origin or wanted != Sampling.loudness:
            again = "with --keep-level" if wanted is None else "at that level"
            raise UserError(
                f"The track {name} was made from audio at {_level(level)}, but the codec takes it "
                f"at {_level(wanted)}. Make it again {again}, or if it does not depend on the "
                "level, with hvdac.add_track and invariant=True."
            )
        return with_loudness(config, UNLEVELLED if level is None else level)
    return config


def _level(loudness: float | None) -> str:
    return "its own level" if loudness is None else f"{loudness:g} LUFS"
