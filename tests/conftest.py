"""Fixtures that tests of several packages share."""

import contextlib
import gc

import jax
import pytest

from axonal.nn.execution import sharing
from axonal.nn.kernels import KERNELS, xla
from axonal.nn.kernels.kernel import Kernel
from axonal.nn.kernels.patterns import Chain


def pytest_collection_modifyitems(items):
    """The builds take minutes each. Begun last, they would leave the other worker idle."""
    items.sort(key=lambda item: item.path.name != "test_packaging.py")


def pytest_collection_finish():
    """Tracing makes many objects, and collecting them as often as Python does costs a tenth."""
    gc.freeze()
    gc.set_threshold(50_000, 20)


@pytest.fixture(autouse=True)
def forget_patched_programs(request):
    """A patch to a built-in part is not among its facts, so it must meet no other programs."""
    patches = "monkeypatch" in request.fixturenames
    if patches:
        sharing.forget()
    yield
    if patches:
        sharing.forget()


@pytest.fixture
def add_kernel(monkeypatch):
    """Puts a kernel for a chain of layers in front of the CPU's own, for this test."""

    def add(run, *kinds, **options):
        kernel = Kernel("added", Chain(*kinds), run, **options)
        monkeypatch.setitem(KERNELS, "cpu", [kernel, *KERNELS["cpu"]])

    return add


@pytest.fixture
def without_native_kernels(monkeypatch):
    """Leaves the CPU the kernels that it has where Axonal was installed without a compiler."""
    monkeypatch.setitem(KERNELS, "cpu", xla.KERNELS)


@pytest.fixture
def compilations():
    """A context that gives the names of the programs that XLA compiles within it."""
    sharing.forget()

    @contextlib.contextmanager
    def listening():
        names = []

        def listen(event, duration, **details):
            if event.endswith("backend_compile_duration"):
                names.append(details.get("fun_name", ""))

        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            yield names
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)

    return listening
