"""Where results go: results.json, W&B and the terminal."""
