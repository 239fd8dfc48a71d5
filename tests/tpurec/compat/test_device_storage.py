"""What `compat.device_storage` takes for granted."""

import io

import pytest
import torch

from tpurec.compat import device_storage

pytestmark = pytest.mark.usefixtures("emulated_tpu")


def test_a_new_tensor_is_on_the_device_and_grows_with_its_strides():
    torch.ones(1, device="tpu")
    tensor = device_storage.new_tensor((0,), torch.float32)
    assert (tensor.device.type, tensor.untyped_storage().nbytes()) == ("tpu", 0)
    device_storage.restride(tensor, (4, 3), (1, 4), 1)
    assert (tensor.stride(), tensor.untyped_storage().nbytes()) == ((1, 4), 52)


def test_the_older_file_format_goes_through_the_storage_s_methods():
    file = io.BytesIO()
    torch.save(torch.arange(3.0).to("tpu"), file, _use_new_zipfile_serialization=False)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert (loaded.device.type, loaded.cpu().tolist()) == ("tpu", [0, 1, 2])
