"""The suite's marks. conftest.py says what they mean."""

import pytest

small, sanitize, card = pytest.mark.small, pytest.mark.sanitize, pytest.mark.card


def params(names, emulated, others):
    """pytest.mark.parametrize, with the first list's cases marked `small`."""
    marked = [pytest.param(*(case if "," in names else [case]), marks=small) for case in emulated]
    return pytest.mark.parametrize(names, [*marked, *others], ids=lambda v: str(v).removeprefix("torch."))
