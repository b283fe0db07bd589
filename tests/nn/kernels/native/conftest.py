import pytest

from axonal.nn.kernels.native import library


@pytest.fixture(autouse=True)
def loaded():
    library.start()
