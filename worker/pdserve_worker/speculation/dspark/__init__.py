"""DSpark: one pass over a block of masks, then a cheap left-to-right correction."""
