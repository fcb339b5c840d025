"""ONNX files: writing them for the toolkit, and reading those that others exported."""
