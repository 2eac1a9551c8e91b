"""The ops on a GPU. No grid and no allocation depends on a tensor's values."""
