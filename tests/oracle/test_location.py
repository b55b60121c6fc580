import math

import msgspec
import pytest
import torch

from sdpa_harness.oracle.budget import Expected
from sdpa_harness.oracle.compare import compare
from sdpa_harness.results.records import Finding, Picture


def finding_of(errors):
    zeros = torch.zeros(errors.shape, dtype=torch.float64)
    return compare("out", errors, Expected(zeros, zeros, zeros + 0.5, zeros)).finding


def test_a_picture_tells_a_diagonal_from_the_square_that_its_strips_allow():
    finding = finding_of(torch.eye(3).expand(2, 1, 3, 3))
    assert finding.where == ["##", "#", "###", "###"]
    assert finding.picture == Picture((1, 1), ((1, "#.."), (1, ".#."), (1, "..#")))


def test_a_picture_is_that_of_the_head_with_the_worst_element():
    finding = finding_of(torch.tensor([[[[1.0, 1], [0, 0]], [[0, 0], [0, 2]]]]))
    assert (finding.where[1], finding.picture.bands) == ("##", ((1, ".."), (1, ".#")))


@pytest.mark.parametrize(("rows", "tile"), [(33, 32), (96, 64), (257, 128), (1000, 32)])
def test_a_last_tile_starts_between_two_cells(rows, tile):
    errors, start = torch.zeros(1, 2, rows, 2), (rows - 1) // tile * tile
    errors[0, 1, start:] = 1
    finding = finding_of(errors)
    (right, right_marks), (wrong, wrong_marks) = finding.picture.bands
    assert (right * finding.picture.cell[0], right_marks, wrong_marks) == (start, "..", "##")
    assert right + wrong <= 32
    assert finding.first == (0, 1, start, 0)


def test_marks_tell_some_from_all_and_from_nan():
    errors = torch.zeros(1, 64)
    errors[0, :8] = torch.tensor([1, 0, 1, 1, math.nan, 0, 0, math.inf])
    assert finding_of(errors).picture == Picture((1, 2), ((1, "+#!!" + "." * 28),))


def test_a_vector_has_a_strip_and_no_picture():
    finding = finding_of(torch.tensor([0.0, 1.0]))
    assert (finding.where, finding.picture) == ([".#"], None)


def test_a_picture_of_scattered_errors_stays_small_and_is_read_back():
    finding = finding_of(torch.rand(1024, 256, generator=torch.Generator().manual_seed(0)) / 1.995)
    assert len(finding.picture.bands) == 32
    assert len(msgspec.json.encode(finding.picture)) < 1400
    assert msgspec.json.decode(msgspec.json.encode(finding), type=Finding) == finding
