import inspect
import textwrap


def plant(monkeypatch, owner, name, right, wrong):
    """Replaces a function by one whose source has a mistake in it."""
    function = getattr(owner, name)
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(right) == 1
    mutated = {}
    exec(source.replace(right, wrong), function.__globals__, mutated)
    monkeypatch.setattr(owner, name, mutated[name])
