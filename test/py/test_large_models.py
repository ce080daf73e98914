"""The checks of scripts/check_large_models.py, on models just large enough for their memory to show."""

import pytest
from check_large_models import check_generation, check_training


@pytest.mark.long
@pytest.mark.parametrize(
    ("check", "sizes"),
    [
        (check_generation, {"width": 1024, "layers": 24, "vocabulary": 64000}),
        (check_training, {"width": 1536, "layers": 2, "vocabulary": 256}),
    ],
)
def test_no_process_holds_the_whole_model(check, sizes, tmp_path):
    assert [text for is_met, text in check(tmp_path, **sizes) if not is_met] == []
