"""Without this file pytest would import tests/cuda as `cuda`, which is NVIDIA's package."""
