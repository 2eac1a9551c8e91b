"""DeepSeek V4 and V4.1: a window plus compressed attention, experts, and a residual of several streams."""
