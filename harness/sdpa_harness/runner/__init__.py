"""Plans checks and runs them. Kernels run only in worker processes, and only those import torch."""
