"""Sets a machine up with the Horovod that suits it, and checks the result."""

from collections.abc import Iterator
from pathlib import Path

from hvdac.cluster import build, gpus
from hvdac.cluster.doctor import Finding, examine
from hvdac.cluster.launcher import launched
from hvdac.util.console import Progress, say


def install_horovod(nccl: bool | None, cuda_arch: str | None, source: Path | None) -> None:
    """With `nccl` as None, the machine and any earlier build decide."""
    variant = build.Variant(_wants_nccl(cuda_arch) if nccl is None else nccl, cuda_arch)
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
    kind = "with NCCL" if variant.nccl else "for CPUs"
    say(f"Installed Horovod {build.VERSION} {kind}. Its wheel and log are in {wheel.parent}.")


def examine_machine(train: bool) -> Iterator[Finding]:
    """Checks the installation, and with `train` real steps too."""
    if not (train and launched()):  # these checks start processes, and an mpirun of their own
        yield from examine()
    if train:
        from hvdac.workflows.benchmarking.acceptance import examine_training

        yield from examine_training()


def _wants_nccl(cuda_arch: str | None) -> bool:
    if cuda_arch:
        return True
    if earlier := build.installed_variant():  # such as an NCCL build from a login node with no GPU
        return earlier.startswith("nccl")
    if gpus.has_gpu() and not build.cuda_toolkit():
        say(
            "There is a GPU but no CUDA toolkit, so this Horovod is for CPUs. For GPU ranks, load "
            "the toolkit or install hvdac's extra `nvcc`, and run: hvdac install-horovod --nccl"
        )
        return False
    return gpus.has_gpu()
