"""Workers of many ranks: how a model is split, and how one rank leads the others."""
