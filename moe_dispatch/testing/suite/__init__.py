"""Tests any backend against the reference. Each test takes the fixture `backend`, a name."""

import pytest

pytest.register_assert_rewrite(f"{__name__}.checks")
