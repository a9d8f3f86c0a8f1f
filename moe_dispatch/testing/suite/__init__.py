"""The parity suite and the hard cases. Each test takes the fixture `backend`, a name."""

import pytest

pytest.register_assert_rewrite(f"{__name__}.checks")
