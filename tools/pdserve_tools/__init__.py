"""Tools that use the worker but do not serve: training, tiny checkpoints, planning and the self-test."""
