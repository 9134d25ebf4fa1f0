"""Forces the order in which two processes get on."""


def interleave(monkeypatch, owner, name, other_work, when="before"):
    """The other work happens once, just before or after the next call of the function."""
    function = getattr(owner, name)

    def interleaved(*arguments):
        monkeypatch.setattr(owner, name, function)
        if when == "before":
            other_work()
        result = function(*arguments)
        if when == "after":
            other_work()
        return result

    monkeypatch.setattr(owner, name, interleaved)
