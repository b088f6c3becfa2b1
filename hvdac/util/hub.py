"""The Hugging Face hub and transformers, which are extras."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from glob import escape
from pathlib import Path
from typing import Any

from hvdac.util import host
from hvdac.util.errors import UserError, first_line


def fetch(repository: str, names: Sequence[str]) -> Path:
    """Downloads those of these files that exist and are not cached, and returns their folder."""
    with _client(repository) as hub:
        patterns = [escape(name) for name in names]
        return Path(hub.snapshot_download(repository, allow_patterns=patterns))


def list_files(repository: str) -> list[str]:
    """Returns the names of a repository's files, or with no network of those in the cache."""
    with _client(repository) as hub:
        try:
            return list(hub.list_repo_files(repository))
        except Exception as error:
            try:
                cached = hub.snapshot_download(repository, local_files_only=True, allow_patterns=[])
            except Exception:
                raise error from None
    return [str(path.relative_to(cached)) for path in Path(cached).rglob("*") if path.is_file()]


@contextmanager
def _client(repository: str) -> Iterator[Any]:
    """Yields the hub's library, and turns its failures into messages about `repository`."""
    try:
        import huggingface_hub.errors
    except ImportError as error:
        raise UserError(
            f"{repository} is no path here. If it is a hub name, run `pip install huggingface_hub`."
        ) from error
    try:
        yield huggingface_hub
    except huggingface_hub.errors.GatedRepoError as error:
        raise UserError(
            f"{repository} is gated. Accept its licence on the hub, and run `hf auth login`."
        ) from error
    except Exception as error:  # the hub's and the network's errors have no common type
        cause = first_line(error)
        raise UserError(
            f"{repository} is no path here, and cannot be fetched from the Hugging Face hub "
            f"({cause}). Check the name, or download the model elsewhere and give its folder."
        ) from error


def import_transformers() -> Any:
    """Returns the module, with its progress bars off until the workflow ends."""
    try:
        import transformers
    except ImportError as error:
        raise UserError("This needs transformers. Run `pip install 'transformers>=5'`.") from error
    if (logging := transformers.utils.logging).is_progress_bar_enabled():
        logging.disable_progress_bar()
        host.undo_later(logging.enable_progress_bar)
    return transformers


def load_pretrained(model_class: Any, name: str) -> Any:
    """Loads a speech model of transformers in fp32. Raises `ValueError` if it lacks a weight."""
    import torch

    logging = import_transformers().utils.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # or it lists the weights of a head that is not needed
    try:
        with torch.random.fork_rng(devices=[]):
            model, loading = model_class.from_pretrained(
                name, dtype=torch.float32, output_loading_info=True
            )
    finally:
        logging.set_verbosity(verbosity)
    # Only training uses that one.
    if missing := [key for key in loading["missing_keys"] if not key.endswith("masked_spec_embed")]:
        raise ValueError(f"{min(missing)} is missing")
    return model
