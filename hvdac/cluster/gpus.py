"""Tells whether torch can use this machine's GPUs, and what to install if it cannot."""

import re
import shutil
import subprocess
from collections.abc import Sequence

# PyPI's torch is built for CUDA 13 from 2.11 on, and for CUDA 12.8 before that.
_OLDER_TORCH = "pip install 'torch==2.8.*' 'torchaudio==2.8.*'"
_REBUILD = "then run `hvdac install-horovod` again"


def has_gpu() -> bool:
    """Asks the driver, which answers sooner than torch imports."""
    return _ask_driver("-L").startswith("GPU")


def driver_version() -> str | None:
    lines = _ask_driver("--query-gpu=driver_version", "--format=csv,noheader").split()
    return lines[0] if lines and re.fullmatch(r"[\d.]+", lines[0]) else None


def gpu_problem() -> str | None:
    """Returns the cause and cure, if this process sees GPUs on which torch cannot compute."""
    import torch

    # `device_count` asks the driver's management library, and counts GPUs that CUDA cannot use.
    if not (count := torch.cuda.device_count()):
        return None
    if not torch.cuda.is_available():
        return _driver_problem(torch.version.cuda, driver_version())
    for number in range(count):
        capability = torch.cuda.get_device_capability(number)
        if problem := _architecture_problem(capability, torch.cuda.get_arch_list()):
            return f"GPU {number} is a {torch.cuda.get_device_name(number)}. {problem}"
    return None


def _driver_problem(cuda: str | None, driver: str | None) -> str:
    cause = f"There is a GPU, but this torch, for CUDA {cuda}, cannot use its driver ({driver})."
    needed = 580 if str(cuda).startswith("13") else 525
    found = int(driver.partition(".")[0]) if driver else needed
    if found >= needed:
        return f"{cause} The driver is new enough, so check it with `nvidia-smi`."
    if found >= 525:
        return f"{cause} Upgrade the driver to {needed}, or run `{_OLDER_TORCH}`, and {_REBUILD}."
    return f"{cause} Upgrade the driver to {needed} or later."


def _architecture_problem(capability: tuple[int, int], built_for: Sequence[str]) -> str | None:
    """Machine code runs on later GPUs of its own major version, and PTX on any later GPU."""
    oldest = capability
    for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(built_for)):
        built = int(major), int(minor)
        if built <= capability and (kind == "compute" or built[0] == capability[0]):
            return None
        oldest = min(oldest, built)
    if not built_for:  # a build that does not say, such as one for another vendor
        return None
    if oldest < capability:
        cure = "Install a newer torch"
    elif capability >= (7, 0):
        cure = f"Run `{_OLDER_TORCH}`"
    else:
        cure = "Install PyTorch's own build of torch for CUDA 12.6"
    return (
        f"This torch has no code for its compute capability, {capability[0]}.{capability[1]}, but "
        f"only for {', '.join(built_for)}. {cure}, and {_REBUILD}."
    )


def _ask_driver(*arguments: str) -> str:
    if not shutil.which("nvidia-smi"):
        return ""
    return subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True).stdout
