import pytest

from axonal.nn.kernels.native import library


@pytest.fixture
def instruction_sets():
    """Iterating over it switches to each set that this processor has."""
    best = library.start()
    yield filter(library.choose, library.INSTRUCTION_SETS)
    library.choose(best)
