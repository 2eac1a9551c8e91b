import torch

# Tests share the cores with the servers that they start, and OpenMP crawls when its threads wait for one.
torch.set_num_threads(1)
