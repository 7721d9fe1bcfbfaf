import hashlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from identity.errors import InputError
from identity.trace import fingerprint
from identity.trace.fingerprints import device
from identity.trace.fingerprints.tensors import of_all

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
DTYPES = [torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex128]


def by_definition(tensor):
    form = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
    dense = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.reshape(-1))
    data = bytes(dense.view(torch.uint8).tolist()) if tensor.numel() else b""
    total = int.from_bytes(hashlib.sha256(form.encode()).digest()[:8], "little")
    for number, start in enumerate(range(0, len(data), 8), 1):
        z = (
            int.from_bytes(data[start : start + 8], "little") + number * 0x9E3779B97F4A7C15
        ) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        total += z ^ z >> 31
    return total % 2**64


def views(on, number):
    """Sliced, permuted, expanded and misaligned, of up to eight dimensions."""
    choose = random.Random(0)
    for _ in range(number):
        dtype, rank = choose.choice(DTYPES), choose.randrange(9)
        shape = [choose.choice([1, 2, 3, 4, 8, 17] if rank < 4 else [1, 2, 3]) for _ in range(rank)]
        size, offset = torch.Size(shape).numel(), choose.choice([0, 0, 1, 3])
        values = torch.tensor([choose.randrange(200) for _ in range(size + offset)])
        view = (values % 2 if dtype == torch.bool else values).to(on, dtype)[offset:].view(shape)
        view = view[
            tuple(slice(choose.choice([0, 0, 0, 1]), None, choose.choice([1, 1, 2])) for _ in shape)
        ]
        view = view.permute(choose.sample(range(rank), rank)) if choose.random() < 0.5 else view
        yield view.expand(3, *view.shape) if choose.random() < 0.2 else view


@pytest.mark.parametrize("on", DEVICES)
def test_any_view_has_the_value_of_the_definition(on):
    tensors = list(views(on, 600))
    assert of_all(tensors) == [by_definition(tensor) for tensor in tensors]


def test_the_value_is_fixed_since_traces_hold_it():
    assert fingerprint(torch.arange(6.0).view(2, 3)) == 0x22E86923A758007F


@pytest.mark.parametrize("on", DEVICES)
def test_any_one_bit_and_any_exchange_changes_it(on):
    start = torch.arange(21, dtype=torch.uint8)
    variants = [start]
    for at in range(len(start)):
        variants += [start.index_put((torch.tensor(at),), start[at] ^ 1 << bit) for bit in range(8)]
        for other in range(at):
            variants.append(start.index_put((torch.tensor([at, other]),), start[[other, at]]))
    assert len(set(of_all([each.to(on) for each in variants]))) == len(variants)


def test_dtype_shape_and_the_sign_of_zero_count():
    zeros = torch.zeros(8)
    tensors = [zeros, -zeros, torch.ones(8), zeros.int(), zeros.view(2, 4), zeros[:0], zeros[0]]
    assert len(set(of_all(tensors))) == len(tensors)


@pytest.mark.parametrize("on", DEVICES)
def test_tensors_of_other_kinds_go_by_their_elements(on):
    waves, table = torch.randn(5, dtype=torch.complex64).to(on), torch.eye(3, device=on)
    assert (
        fingerprint(waves.conj()) == fingerprint(waves.conj().resolve_conj()) != fingerprint(waves)
    )
    assert fingerprint(torch.nn.Parameter(table)) == fingerprint(table)
    assert fingerprint(table.to_sparse()) == fingerprint(table.cpu().to_sparse())
    assert fingerprint(table.to_sparse()) != fingerprint((table * 2).to_sparse())


@pytest.mark.parametrize("value", [torch.empty(3, device="meta"), [1.0], None])
def test_what_has_no_elements_is_refused(value):
    with pytest.raises(InputError, match="fingerprint"):
        fingerprint(value)


def test_a_tensor_whose_storage_was_freed_is_refused():
    tensor = torch.ones(1000)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(InputError, match="has no fingerprint"):
        fingerprint(tensor)


@pytest.mark.parametrize("arch", ["sm_75", "sm_90", "sm_120"])
def test_the_kernel_compiles(arch):
    assert b"identity_fingerprint" in device.cubin(arch)


@pytest.mark.gpu
def test_a_thread_that_has_no_context_yet_can_take_one():
    tensor = torch.arange(5.0, device="cuda")
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(fingerprint, tensor).result() == fingerprint(tensor.cpu())


@pytest.mark.gpu
def test_large_tensors_have_the_same_value_on_both_devices():
    big = torch.randn(3001, 4099, device="cuda", dtype=torch.bfloat16)
    tensors = [big, big.t(), big[:, 1:], big.view(-1)[1:], big[:, :4096], big.float()[::2]]
    assert of_all(tensors * 20) == of_all([each.cpu() for each in tensors]) * 20


@pytest.mark.gpu
def test_a_tensor_of_more_than_four_gibibytes_is_read_to_its_end():
    big = torch.zeros(5 << 30, dtype=torch.uint8, device="cuda")
    before = fingerprint(big)
    big[-1] = 1
    assert fingerprint(big) != before
    big[-1] = 0
    assert fingerprint(big) == before
