"""`rkqat analyze`: where a run lost accuracy, and what would win it back."""
