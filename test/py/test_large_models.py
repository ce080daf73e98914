"""The checks of scripts/check_large_models.py, on smaller models."""

import pytest
from check_large_models import check_generation, check_training

pytestmark = pytest.mark.long


def test_no_process_holds_the_whole_of_a_checkpoint(tmp_path):
    assert [text for is_met, text in check_generation(tmp_path, layers=1, overhead=32 << 20) if not is_met] == []


def test_a_model_that_eight_processes_made_resumes_on_four_with_the_losses_of_one(tmp_path):
    losses_agree, text = next(check_training(tmp_path, width=128, layers=2, vocabulary=64))
    assert losses_agree, text
