"""Step times on a GPU, at real models' shapes with random weights, beside the floors that the card sets."""
