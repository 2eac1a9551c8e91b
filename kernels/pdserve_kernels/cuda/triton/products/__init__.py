"""Products of activations and weights, for linear layers and for stacks of experts."""
