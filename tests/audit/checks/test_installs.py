"""Libraries whose parts do not match."""

import os

import pytest

from identity.audit.checks import general
from identity.audit.model import Library
from tests.audit.support import recorded, with_runtime


def wheel(file, version, package="nvidia-cudnn-cu13"):
    return Library(file.partition(".so")[0], "0" * 64, version, package, f"/{package}/{file}")


def loose(file, folder="/system"):
    name, _, version = file.partition(".so")
    return Library(name, "1" * 64, version[1:] or None, None, os.path.join(folder, file))


def found(*libraries):
    report = with_runtime(recorded("machine"), libraries=libraries, driver=None)
    return list(general.check(report))


GRAPH = wheel("libcudnn_graph.so.9", "9.20.0.48")


@pytest.mark.parametrize(
    "parts",
    [
        (GRAPH, loose("libcudnn_ops.so.9.23.0")),
        (GRAPH, loose("libcudnn_ops.so.9.20.1")),
        (GRAPH, loose("libcudnn_ops.so.9.2.0")),
        (wheel("libcublas.so.13", "13.1.0.3", "nvidia-cublas"), loose("libcublasLt.so.13.0.2.14")),
        (loose("libnvrtc.so.13.0.88"), loose("libnvrtc-builtins.so.13.1")),
        (wheel("libtorch_cpu.so", "2.11.0", "torch"), wheel("libc10_cuda.so", "2.9.1", "pytorch")),
    ],
)
def test_parts_of_two_releases_are_an_error_that_names_both(parts):
    [finding] = found(*parts)
    assert (finding.code, finding.severity) == ("library-mismatch", "error")
    assert all(f"{part.name} of {part.version} in " in finding.message for part in parts)


@pytest.mark.parametrize(
    "parts",
    [
        (GRAPH, loose("libcudnn_ops.so.9.20.0")),
        (GRAPH, loose("libcudnn_ops.so.9", "/nvidia-cudnn-cu13")),
        (loose("libcudnn.so.9"), loose("libcudnn_ops.so"), loose("libcudnn_cnn.so.9.20.0")),
        (loose("libcusparse.so.12.6.3.3"), loose("libcusparseLt.so.0.8.0")),
        (wheel("libnvrtc.so.13", "2.11.0", "torch"), loose("libnvrtc-builtins.so.13.0.88")),
        (GRAPH, *map(loose, ["libcudnn.so.9.20.0", "libcudnn.so.8.9.7", "libcudnn_a.so.8.9.7"])),
        recorded("fp32").runtime.libraries,
    ],
)
def test_parts_that_can_be_of_one_release_or_have_their_own_are_no_mismatch(parts):
    assert "library-mismatch" not in [finding.code for finding in found(*parts)]


def test_a_part_of_no_known_release_is_noted_only_if_it_lies_apart_from_a_package():
    [finding] = found(GRAPH, loose("libcudnn_ops.so.9"))
    assert (finding.code, finding.severity) == ("library-split", "info")
    assert "libcudnn_ops of an unknown release in /system" in finding.message
    assert found(GRAPH, loose("libcudnn_ops.so.9", "/nvidia-cudnn-cu13")) == []
