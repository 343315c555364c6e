"""The functions that a torch artifact's `model.py` gets."""

import math

import pytest
import torch
from support.shipped import import_ranks, import_shipped

helpers = import_shipped("torch", "helpers", ranks=import_ranks(2))


def test_a_log_probability_near_zero_keeps_its_digits():
    assert helpers.fine_log_softmax(torch.tensor([0.0, -30.0]), 0)[0].item() / math.exp(-30) == pytest.approx(-1)


@pytest.mark.parametrize(("interleaved", "turned"), [(False, [-3, -4, 1, 2]), (True, [-2, 1, -4, 3])])
def test_rope_turns_each_pair(interleaved, turned):
    x = torch.tensor([[1.0, 2, 3, 4]])
    assert helpers.rope(x, torch.zeros(1, 4), torch.ones(1, 4), interleaved).tolist() == [turned]


def test_a_fully_masked_row_attends_to_nothing():
    q, v = torch.zeros(1, 1, 2, 1), torch.tensor([2.0, 4.0]).view(1, 1, 2, 1)
    mask = torch.tensor([[True, True], [False, False]])
    assert helpers.attend(q, q, v, mask, scale=1.0).flatten().tolist() == [3, 0]


def test_packed_sequences_do_not_see_each_other():
    q, v = torch.zeros(3, 1, 1), torch.tensor([2.0, 4.0, 9.0]).view(3, 1, 1)
    assert helpers.packed_attention(q, q, v, torch.tensor([2, 1]), scale=1.0).flatten().tolist() == [3, 3, 9]


def test_a_cache_is_written_in_place_and_read_by_its_block_table():
    k_cache, v_cache = torch.zeros(2, 2, 2, 1, 1)
    v = torch.tensor([2.0, 100.0, 4.0]).view(3, 1, 1)
    helpers.cache_write(v, v, k_cache, v_cache, torch.tensor([2, -1, 3]))
    assert v_cache.flatten().tolist() == [0, 0, 2, 4]
    tables, lengths = torch.tensor([[1, 0]]), torch.tensor([2])
    assert helpers.paged_attention(torch.zeros(1, 1, 1), k_cache, v_cache, tables, lengths, scale=1.0).item() == 3
