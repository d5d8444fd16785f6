import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# A fault in maskfuse must fail a test, and not pass for a kept layer.
os.environ["MASKFUSE_DEBUG"] = "1"

import pytest

pytest.register_assert_rewrite("support")
