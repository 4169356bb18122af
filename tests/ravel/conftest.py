import pytest

from tests.ravel.strategies import forced


@pytest.fixture(params=["host", "compiled", "accelerator"])
def strategy(request):
    with forced(request.param):
        yield request.param
