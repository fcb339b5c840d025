"""Everything that knows ultralytics: checkpoints, layers, loss and augmentations."""
