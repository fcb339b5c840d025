"""Quantization-aware training in Lightning."""
