"""Multi-token prediction: one more layer in the model's own checkpoint, run once for each proposed token."""
