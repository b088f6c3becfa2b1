"""The `dac` package's layers, computed faster on the same parameters."""
