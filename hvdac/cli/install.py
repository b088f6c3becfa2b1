"""Commands that set a machine up, and check it."""

import json
import re
from pathlib import Path

import click

from hvdac.cli.options import as_json
from hvdac.cluster.launcher import launched
from hvdac.util.errors import MISTAKE


@click.command("install-horovod")
@click.option(
    "--nccl/--no-nccl",
    default=None,
    help="Build with NCCL, which GPU ranks need.  [default: if this machine has a GPU]",
)
@click.option(
    "--cuda-arch",
    metavar="80,90",
    help="Compile for these compute capabilities only.  [default: all]",
)
@click.option(
    "--source",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A copy of horovod-0.28.1.tar.gz, for a machine where pip cannot download it.",
)
def install_horovod(nccl: bool | None, cuda_arch: str | None, source: Path | None) -> None:
    """Build Horovod against this environment's torch and MPI, and install it."""
    from hvdac.workflows import install

    if cuda_arch and not re.fullmatch(r"\d+(,\d+)*", cuda_arch):
        raise click.BadParameter("write numbers, as in 80,90", param_hint="--cuda-arch")
    install.install_horovod(nccl, cuda_arch, source)


@click.command()
@click.option(
    "--train",
    is_flag=True,
    help="Also check real training steps on this machine's device. This takes a few minutes.",
)
@as_json
def doctor(train: bool, as_json: bool) -> int:
    """Check torch, the GPUs, MPI and Horovod, and say how to mend what is wrong.

    With --train, it is an acceptance test of a new machine, and it may run under horovodrun or
    mpirun to test the ranks of a real job. Its output can be pasted into a bug report.
    """
    from hvdac.workflows.install import examine_machine

    is_rank_zero = (launched() or (1, 0))[1] == 0
    findings = []
    for finding in examine_machine(train):
        findings.append(finding._asdict())
        if is_rank_zero and not as_json:
            click.echo(f"{'WRONG' if finding.cure else 'ok':6}{finding.part:11}{finding.found}")
            if finding.cure:
                click.echo(f"{'':17}Cure: {finding.cure}")
    healthy = not any(finding["cure"] for finding in findings)
    if is_rank_zero and as_json:
        click.echo(json.dumps({"ok": healthy, "checks": findings}))
    return 0 if healthy or not is_rank_zero else MISTAKE
