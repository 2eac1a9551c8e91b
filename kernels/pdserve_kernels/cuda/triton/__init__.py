"""The ops in Triton: compiled on a GPU, interpreted on a CPU, and only recorded on the meta device."""
