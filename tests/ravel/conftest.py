import pytest

from treekit._ravel import warmup


@pytest.fixture(params=["host", "compiled", "accelerator"])
def strategy(request):
    with warmup.forced(request.param):
        yield request.param
