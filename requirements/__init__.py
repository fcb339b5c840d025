"""Pinned requirements, shipped as `rkqat.requirements`."""
