"""Our own collectives get tensors that NCCL accepts. The meta device stands in for a GPU."""

import pytest
import torch

from determined_llm.forward import heads
from determined_llm.forward.flat import FlatForward
from determined_llm.forward.flat_proof import make_flat
from determined_llm.forward.sequence import SequenceGroup
from determined_llm.parallel.onebit import OneBitAdam
from determined_llm.parallel.parking import over_ranks
from tests.support import dispatch, families
from tests.support.dispatch import META
from tests.support.passes import random_examples


@pytest.mark.parametrize("head", [heads.cross_entropy, heads.log_probabilities])
def test_sequence_parallelism(head):
    model = families.model("llama")
    assert make_flat(model, 256).reason is None
    model.to(META)
    with dispatch.watching_collectives(ranks=3) as called, dispatch.watching():
        forward = FlatForward(model, META, group=SequenceGroup(3))
        forward(random_examples((9, 31)), head)[0].sum().backward()
    # Four exchanges in each of two layers and one for the head, and as many for the gradients.
    assert called == ["alltoall_base_"] * 18


def test_one_bit_adam():
    weight = torch.nn.Parameter(torch.zeros(30, 20, device=META))
    weight.grad = torch.zeros_like(weight)
    optimizer = OneBitAdam([weight], freeze_step=1)
    with dispatch.watching_collectives(ranks=2) as called:
        for _ in range(3):
            optimizer.step()
    assert called == ["alltoall_base_", "allgather_"] * 2


def park_and_fetch(device):
    """The weight is on the host, as it is while a model loads."""
    fetch = over_ranks(device)(torch.zeros(101, dtype=torch.uint8))
    fetch(torch.empty(101, dtype=torch.uint8, device=META))


def test_parking():
    with dispatch.watching_collectives(ranks=2) as called:
        park_and_fetch(META)
    assert called == ["allgather_"]


def test_the_watch_sees_shares_that_were_left_on_the_host():
    with dispatch.watching_collectives(ranks=2), pytest.raises(AssertionError, match="on the host"):
        park_and_fetch(torch.device("cpu"))
