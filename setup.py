import re
from pathlib import Path

from setuptools import find_packages, setup

here = Path(__file__).parent

setup(
    name="hvdac",
    version=re.findall(r'__version__ = "(.+)"', (here / "hvdac/__init__.py").read_text())[0],
    description="Trains the Descript Audio Codec on clusters, with Horovod and HDF5 feature stores",
    long_description=(here / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11",
    packages=find_packages(include=["hvdac", "hvdac.*"]),
    package_data={"hvdac": ["presets/*.yaml", "py.typed"]},
    entry_points={"console_scripts": ["hvdac = hvdac.__main__:main"]},
    install_requires=[
        "torch>=2.14,<2.15",  # Horovod is compiled against it: the range is what is tested
        "descript-audio-codec==1.0.0",  # the fast path follows its modules' structure
        "mpi4py>=4.1",
        "click>=8.2",
        "h5py>=3.12",
        "av>=14",
        "numpy>=2",
        "psutil",
        "pydantic>=2.7",
        "pyyaml",
        "rich",
        "safetensors",
        "soundfile>=0.13",
        "soxr",
        "tensorboard",
        "xxhash>=3",
    ],
    extras_require={
        # Unpatched, it does not compile against this torch: run `hvdac install-horovod` first.
        "horovod": ["horovod[pytorch]==0.28.1"],
        "test": [
            "hypothesis",
            "import-linter",
            "mypy",
            "pytest",
            "pytest-xdist",
            "ruff",
            "types-psutil",
            "types-PyYAML",
        ],
    },
)
