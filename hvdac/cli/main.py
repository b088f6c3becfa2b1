"""Gathers the commands, and turns mistakes into messages."""

import io
import os
import sys
import warnings

import click

from hvdac import __version__
from hvdac.cli import evaluate, features, install, jobs, models, runs, train
from hvdac.cluster.launcher import let_rank_zero_speak
from hvdac.util.console import say
from hvdac.util.errors import INTERRUPTED, MISTAKE, UserError, explaining_paths

features.features.add_command(models.tokenize)
features.features.add_command(models.embed)
_COMMANDS = (
    features.features,
    train.train,
    train.config,
    train.benchmark,
    runs.status,
    runs.stop,
    runs.logs,
    runs.report,
    runs.compare,
    evaluate.evaluate,
    models.info,
    models.export,
    models.reconstruct,
    models.encode,
    models.decode,
    jobs.launch,
    jobs.submit,
    install.install_horovod,
    install.doctor,
)


@click.group(commands=_COMMANDS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="hvdac")
def hvdac() -> None:
    """Train neural audio codecs on your own audio, on one machine or many."""


def run() -> int:
    """Runs the command line, and returns its exit status."""
    # NumPy's products are small here, and its idle threads would spin on other workers' cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # The `dac` package uses parts of torch that are deprecated, which a user cannot change.
    warnings.filterwarnings("ignore", r".*torch\.(nn\.utils\.weight_norm|jit\.script)")
    # A path may hold bytes that are not UTF-8, which are printed as they are.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape")
    try:
        with explaining_paths():
            return int(hvdac.main(prog_name="hvdac", standalone_mode=False) or 0)
    except click.Abort:
        say("Interrupted.")
        return INTERRUPTED
    except click.ClickException as error:
        let_rank_zero_speak()
        error.show(usage := io.StringIO())
        say(usage.getvalue().rstrip())  # which masks any secret among the arguments
        return MISTAKE
    except UserError as error:
        let_rank_zero_speak()
        say(f"Error: {error}")
        return error.status
