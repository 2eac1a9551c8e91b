"""The decoders keep their bits on a GPU through the handoff, the prefix cache, retraction and MTP."""

import pytest
import torch

from pdserve_tools.tiny import write_tiny
from tests.worker.models.decoders.test_serving import check_same_bits, every_family

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@every_family
async def test_no_way_of_serving_changes_a_bit(family, tmp_path):
    await check_same_bits(write_tiny(family, tmp_path), family, device="cuda")
