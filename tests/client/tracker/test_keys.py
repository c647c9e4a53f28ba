import pytest

from tunefleet._tracker.keys import pinned


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("pi", "pi@pi-07"),
        ("pi@pi-07", "pi@pi-07"),
        ("pi@ pi-07", "pi@ pi-07"),
        ("pi@ram=8G", "pi@pi-07"),
        ("pi @ owner=a@b, ram=8G", "pi@pi-07"),
        ("pi@lab@ram=8G", "pi@lab@pi-07"),
        ("pi@lab", "pi@lab@pi-07"),
    ],
)
def test_a_key_is_narrowed_to_one_of_its_devices(key, meant):
    assert pinned(key, "pi-07") == meant
