"""The canonical view of a parameter, and its blocks."""

import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from talweg.layout import Layout
from talweg.ops import host

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
block_sizes = st.none() | st.integers(1, 7)


@st.composite
def layouts(draw):
    axes = draw(st.sampled_from(["", "o", "oi", "oik", "oihw", "boi", "ooi", "boiik"]))
    shape = tuple(draw(st.integers(1, 5)) for _ in axes)
    return Layout(shape, "".join(draw(st.permutations(axes))))


def numbered(shape):
    return np.arange(math.prod(shape)).reshape(shape)


@seeded
@given(layouts(), block_sizes)
def test_blocks_hold_each_element_once_and_merge_back(layout, block_size):
    view, x = layout.matrices(block_size), numbered(layout.shape)
    stacks = view.split(host, x)
    assert tuple(stack.shape for stack in stacks) == view.stacks
    assert all(max(shape[1:]) <= (block_size or math.inf) for shape in view.stacks)
    np.testing.assert_array_equal(view.merge(host, stacks), x)

    end_to_end = np.concatenate([stack.ravel() for stack in stacks]).tolist()
    assert sorted(end_to_end) == x.ravel().tolist()


@seeded
@given(st.tuples(*[st.integers(1, 5)] * 4), block_sizes)
def test_a_convolution_has_the_same_blocks_in_both_layouts(shape, block_size):
    oihw = numbered(shape)
    hwio = oihw.transpose(2, 3, 1, 0)
    first = Layout(oihw.shape, "oihw").matrices(block_size).split(host, oihw)
    second = Layout(hwio.shape, "hwio").matrices(block_size).split(host, hwio)
    assert [stack.tolist() for stack in first] == [stack.tolist() for stack in second]


def test_blocks_are_cut_without_padding():
    x = numbered((3, 5))
    whole, right, bottom, corner = Layout((5, 3), "io").matrices(2).split(host, x.T)
    assert whole.tolist() == [[[0, 1], [5, 6]], [[2, 3], [7, 8]]]
    assert right.tolist() == [[[4], [9]]]
    assert bottom.tolist() == [[[10, 11]], [[12, 13]]]
    assert corner.tolist() == [[[14]]]
