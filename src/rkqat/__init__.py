"""Quantization-aware training of YOLOv8 for Rockchip NPUs."""
