"""Reading a graph, from the answers of a real driver. record_driver.py shows what was captured."""

import struct

import pytest

from identity.cuda import graphs
from identity.cuda.driver import api
from identity.cuda.nodes import RawChild, RawNode, RawOther, RawTransfer
from identity.cuda.streams import capture_info


def read(driver):
    return graphs.read(capture_info(driver.stream).graph)


def test_arguments_are_read_from_a_table_and_from_one_block_alike(recorded_driver):
    a, b = recorded_driver.a, recorded_driver.b
    values = [("Q", 0, b), ("Q", 8, a + 16), ("f", 16, 1.5), ("i", 20, 256)]
    for _, kernel in read(recorded_driver)[:2]:
        assert kernel.arguments == [(at, struct.pack(form, value)) for form, at, value in values]
        assert (kernel.function.symbol, *kernel[1:5]) == ("scale", (2, 1, 1), (128, 1, 1), None, 0)


def test_a_cluster_size_is_read(recorded_driver):
    kernel = read(recorded_driver)[2].what
    assert (kernel.grid, kernel.cluster) == ((4, 1, 1), (2, 1, 1))


def test_every_other_kind_of_node_is_read_with_what_it_waits_for(recorded_driver):
    a, b, found = recorded_driver.a, recorded_driver.b, read(recorded_driver)[3:]
    temporary = found[5].what.allocates
    assert len(temporary) == 2048
    assert found == [
        ((1,), RawTransfer((32, 1, 1), (), b, None, b"\7")),
        ((2,), RawTransfer((512, 1, 1), (), b + 1024, a, None)),
        ((1, 2), RawOther("join")),
        ((1,), RawTransfer((16, 2, 3), (128, 1024, 64, 256), b, a + 256 + 64 + 8, None)),
        ((1,), RawTransfer((16, 4, 1), (256,), a, None, b"\2\1")),
        ((1,), RawOther("allocate", allocates=temporary)),
        ((1,), RawTransfer((2048, 1, 1), (), temporary.start, None, b"\0")),
        ((1,), RawOther("free")),
        ((1,), RawChild([RawNode((), RawTransfer((32, 1, 1), (), a, None, b"\4\3\2\1"))])),
        ((1,), RawOther("event record", opaque=True)),
    ]


@pytest.mark.parametrize("query", ["cuGraphKernelNodeGetParams", "cuFuncGetParamInfo"])
def test_a_node_that_the_driver_will_not_describe_is_opaque(query, recorded_driver, monkeypatch):
    monkeypatch.setattr(api(), query, lambda *_: (api().CUresult.CUDA_ERROR_NOT_SUPPORTED, None))
    assert [node.what for node in read(recorded_driver)[:3]] == [RawOther("kernel", True)] * 3
