import re
from pathlib import Path

from setuptools import find_packages, setup

here = Path(__file__).parent
# audiotools needs protobuf below 3.20. These upper bounds are the last releases that accept that,
# and without them pip searches for many minutes.
extras = {
    "diffusers": ["diffusers>=0.35"],
    "dnsmos": ["speechmos", "onnxruntime>=1.20,<1.27"],
    "jax": ["jax"],  # for examples/
    "mlflow": ["mlflow-skinny>=3", "databricks-sdk<0.68", "opentelemetry-proto<1.28"],
    "onnx": ["torch>=2.9", "onnxruntime>=1.20,<1.27"],
    "parquet": ["pyarrow>=17"],
    "pesq": ["pesq"],
    "s3": ["s3fs"],  # which brings fsspec
    "snac": ["snac>=1.2.1"],
    "speaker": ["resemblyzer"],
    "transformers": ["transformers>=5"],
    "visqol": ["visqol-python[accel]>=3.8"],
    "wandb": ["wandb>=0.23,<=0.25.0"],
}

setup(
    name="hvdac",
    version=re.findall(r'__version__ = "(.+)"', (here / "hvdac/__init__.py").read_text())[0],
    description="Trains neural audio codecs on clusters, with Horovod and HDF5 feature stores",
    long_description=(here / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11",
    packages=find_packages(include=["hvdac", "hvdac.*"]),
    package_data={"hvdac": ["config/presets/*.yaml", "report/*.html", "py.typed", "*.pyi"]},
    entry_points={"console_scripts": ["hvdac = hvdac.__main__:main"]},
    install_requires=[
        "torch>=2.8,<2.15",  # Horovod is compiled against it: the range is what is tested
        "descript-audio-codec==1.0.0",  # checks exports, and is the benchmark's baseline
        "mpi4py>=4.1",
        "click>=8.2",
        "h5py>=3.12",
        "av>=14",
        "jinja2",
        "jiwer>=3",
        "lazy_loader>=0.4",
        "matplotlib",
        "ml_dtypes",  # NumPy's bfloat16
        "numpy>=2.1",
        "psutil",
        "pydantic>=2.12",
        "pystoi",
        "pyyaml",
        "regex",  # which knows Unicode's scripts
        "rich",
        "safetensors>=0.8",  # which writes a file without copying its arrays
        "scipy",
        "setuptools<81",  # the TensorBoard that audiotools' protobuf allows needs its pkg_resources
        "soundfile>=0.13",
        "soxr",
        "tabulate",
        "tensorboard",
        "xxhash>=3",
    ],
    extras_require={
        # Unpatched, it does not compile against this torch: run `hvdac install-horovod` first.
        "horovod": ["horovod[pytorch]==0.28.1"],
        # These torches all pin CUDA 13.0. Unbounded, pip takes a newer toolkit and an older torch.
        "nvcc": ["torch>=2.11", "cuda-toolkit[cccl,crt,nvcc,nvvm]==13.0.*"],
        **extras,
        "test": [
            *(package for extra in extras.values() for package in extra),
            "datasets",  # this, lhotse and webdataset write corpora for the tests to read
            "hypothesis",
            "import-linter",
            "lhotse",
            "mypy",
            "pytest>=9",
            "pytest-xdist",
            "ruff",
            "types-psutil",
            "types-PyYAML",
            "types-tabulate",
            "webdataset",
        ],
    },
)
