"""The tests of pumice.torch."""

import warnings

import pytest

import pumice

torch = pytest.importorskip("torch")


@pytest.fixture
def lazy(device):
    """The device "pumice", on each test device in turn."""
    pumice.torch.enable_device(device)
    yield torch.device("pumice", 0)
    torch.pumice.empty_cache()


class Growth:
    """By how much the counters have grown since this was made."""

    def __init__(self):
        self.reset()

    def reset(self):
        self._before = pumice.torch.metrics()

    def __getitem__(self, name):
        now, before = pumice.torch.metrics()[name], self._before[name]
        if name == "fallbacks":
            return {
                operator: count - before.get(operator, 0)
                for operator, count in now.items()
                if count != before.get(operator)
            }
        return now - before


@pytest.fixture
def grown():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Pumice has no lowering")
        yield Growth()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def compiled(device):
    """torch.compile, for each test device in turn."""
    torch.compiler.reset()
    return lambda function, **options: torch.compile(function, backend="pumice", options={"device": device}, **options)
