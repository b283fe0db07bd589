import pytest

from axonal.nn.kernels.native import library


@pytest.fixture(autouse=True)
def loaded():
    library.start()


@pytest.fixture
def instruction_sets():
    """Iterating over it switches to each set that this processor has."""
    yield filter(library.choose, library.INSTRUCTION_SETS)
    library.choose(library.start())
