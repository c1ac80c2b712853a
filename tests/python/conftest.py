import pytest
import torch


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test gets an empty disk cache, a fixed seed and no gradients."""
    monkeypatch.setenv("POLYTRACE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("POLYTRACE_DISABLE", raising=False)
    torch.manual_seed(0)
    with torch.no_grad():
        yield
