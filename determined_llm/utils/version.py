"""The package's version, which a run records and `detllm --version` shows."""

__version__ = "0.2.0"
