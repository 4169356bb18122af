import pytest

from treekit._ravel import strategy as strategies


@pytest.fixture(params=["host", "compiled", "accelerator"])
def strategy(request):
    with strategies.forced(request.param):
        yield request.param
