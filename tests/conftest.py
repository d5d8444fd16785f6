import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import pytest

pytest.register_assert_rewrite("support")
