"""rknn-toolkit2, driven in a child process. Only `worker` imports it."""
