"""Runs PyTorch's OpInfo samples against `autodist.torch`. See scripts/op_info.py."""
