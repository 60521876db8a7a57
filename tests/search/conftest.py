import pytest


@pytest.fixture
def torch():
    """PyTorch, seeded, on one thread: its pool is far slower than that on a busy machine."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield torch
    torch.set_num_threads(threads)
