"""Times steps on a GPU, at real models' shapes with random weights, beside the card's floors."""
