"""The Hugging Face hub and transformers, which are extras."""

from pathlib import Path
from typing import Any

from hvdac.util.errors import UserError, first_line

# The first of these that a repository has are its codec's weights. A diffusers pipeline and VoxCPM
# also hold far larger models, which are not fetched.
_WEIGHTS = "vae/*.safetensors", "audiovae.*", "*.safetensors", "pytorch_model.bin"


def fetch(name: str) -> Path:
    """Downloads a codec from the hub, unless it is in the hub's cache, and returns its folder."""
    try:
        from huggingface_hub import snapshot_download
    except ImportError as error:
        raise UserError(
            f"{name} is no path here. If it is a hub name, run `pip install huggingface_hub`."
        ) from error
    try:
        for weights in _WEIGHTS:
            folder = Path(snapshot_download(name, allow_patterns=["*.json", weights]))
            if any(folder.glob(weights)):
                break
    except Exception as error:  # the hub's and the network's errors have no common type
        cause = first_line(error)
        raise UserError(
            f"{name} is no path here, and cannot be fetched from the Hugging Face hub ({cause}). "
            "Check the name, or download the model elsewhere and give its folder."
        ) from error
    return folder


def import_transformers() -> Any:
    """Returns the module, with its progress bars off."""
    try:
        import transformers
    except ImportError as error:
        raise UserError("This needs transformers. Run `pip install 'transformers>=5'`.") from error
    transformers.utils.logging.disable_progress_bar()
    return transformers
