"""Commands that set a machine up, and check it."""

import json
import re
from pathlib import Path

import click

from hvdac.cli.options import as_json
from hvdac.util.console import Progress, say
from hvdac.util.errors import MISTAKE


@click.command("install-horovod")
@click.option("--nccl/--no-nccl", default=None, help="For GPUs.  [default: if there is one here]")
@click.option("--cuda-arch", metavar="80,90", help="Compute capabilities.  [default: all]")
@click.option(
    "--source",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="horovod-0.28.1.tar.gz, where pip cannot download it.",
)
def install_horovod(nccl: bool | None, cuda_arch: str | None, source: Path | None) -> None:
    """Build Horovod against this environment's torch and MPI, and install it."""
    from hvdac.cluster import build

    if cuda_arch and not re.fullmatch(r"\d+(,\d+)*", cuda_arch):
        raise click.BadParameter("write numbers, as in 80,90", param_hint="--cuda-arch")
    if nccl is None:
        # An earlier choice stands, such as an NCCL build made on a login node with no GPU.
        earlier = build.installed_variant()
        nccl = bool(cuda_arch) or (earlier.startswith("nccl") if earlier else build.has_gpu())
        if nccl and not (cuda_arch or earlier or build.cuda_toolkit()):
            nccl = False
            say(
                "There is a GPU but no CUDA toolkit, so this Horovod is for CPUs. For GPU ranks, "
                "load the toolkit and run: hvdac install-horovod --nccl"
            )
    variant = build.Variant(nccl, cuda_arch)
    if variant.is_installed():
        say(f"Horovod {build.VERSION} is installed.")
        return
    with Progress("", 100) as bar:

        def report(stage: str, percent: int | None) -> None:
            if percent is None:
                bar.label = stage
                say(f"{stage}...")
            else:
                bar.update(percent)

        wheel = build.build_wheel(variant, report, source)
        build.install_wheel(wheel, report)
    say(
        f"Installed Horovod {build.VERSION}{' with NCCL' * nccl}. Its wheel and log: {wheel.parent}"
    )


@click.command()
@as_json
def doctor(as_json: bool) -> int:
    """Check torch, the codec, MPI and Horovod, and say how to mend what is wrong."""
    from hvdac.cluster.doctor import examine

    findings = []
    for finding in examine():
        findings.append(finding._asdict())
        if not as_json:
            click.echo(f"{'WRONG' if finding.cure else 'ok':6}{finding.part:11}{finding.found}")
            if finding.cure:
                click.echo(f"{'':17}Cure: {finding.cure}")
    healthy = not any(finding["cure"] for finding in findings)
    if as_json:
        click.echo(json.dumps({"ok": healthy, "checks": findings}))
    return 0 if healthy else MISTAKE
