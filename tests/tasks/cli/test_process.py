import os

import pytest

from quantlib_tasks.cli.process import limit_hub_timeout


@pytest.mark.parametrize(("given", "kept"), [("30", "30"), ("2000000000", "86400")])
def test_only_a_hub_timeout_that_would_overflow_is_changed(given, kept, monkeypatch):
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", given)
    limit_hub_timeout()
    assert os.environ["HF_HUB_ETAG_TIMEOUT"] == kept
