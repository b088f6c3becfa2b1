"""Extraction in one process, for small stores."""

from contextlib import ExitStack
from pathlib import Path

from hvdac.corpus.recipe import Recipe
from hvdac.extraction.plan import plan_stores
from hvdac.extraction.shard import write_shard


def extract_here(store: Path, recipe: Recipe, root: Path) -> Path:
    """Makes a small store in this process, with no validation split."""
    with ExitStack() as held:
        (build,) = plan_stores(recipe, root, store, held, overwrite=True)
        if not build.is_finished(overwrite=True):
            for job in build.begin():
                write_shard(job, strict=False)
            build.finish()
    return store
