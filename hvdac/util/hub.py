"""Imports transformers, which is an extra."""

from typing import Any

from hvdac.util.errors import UserError


def import_transformers() -> Any:
    """Returns the module, with its progress bars off."""
    try:
        import transformers
    except ImportError as error:
        raise UserError("This needs transformers. Run `pip install 'transformers>=5'`.") from error
    transformers.utils.logging.disable_progress_bar()
    return transformers
