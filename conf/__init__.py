"""The Hydra config groups, shipped as `rkqat.conf`."""
