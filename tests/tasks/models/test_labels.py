import pytest
from torchvision.datasets.folder import find_classes

from quantlib_tasks.models.labels import match_folders

TWELVE = sorted(map(str, range(12)))


def test_numbered_folders_that_sort_two_ways_are_refused_until_the_user_says_which(tmp_path):
    for name in TWELVE:
        (tmp_path / name).mkdir()
    with pytest.raises(ValueError, match=r"model\.labels=sorted"):
        match_folders(TWELVE, (), [""] * 12, None)
    assert match_folders(TWELVE, (), [""] * 12, "sorted").outputs == find_classes(tmp_path)[1]
    assert match_folders(TWELVE, (), [""] * 12, "numbers").outputs["10"] == 10


def test_an_absent_class_is_never_guessed_around():
    with pytest.raises(ValueError, match="from 0 or from 1"):
        match_folders([*"1234"], (), [""] * 5, None)
    assert match_folders([*"1245"], [*"12345"], [""] * 5, None).outputs == {"1": 0, "2": 1, "4": 3, "5": 4}


def test_a_models_own_names_decide():
    assert match_folders(["10", "2"], (), ["2", "7", "10"], None).outputs == {"10": 2, "2": 0}
