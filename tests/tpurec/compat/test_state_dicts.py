"""What `compat.state_dicts` takes for granted."""

import io
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torchrec.distributed import DistributedModelParallel

from tpurec.compat import state_dicts


def test_a_compiled_module_is_found_and_its_keys_made_bare():
    module = nn.Linear(1, 1, bias=False)
    wrapper = torch.compile(module, backend="eager")
    assert state_dicts.compiled_module(wrapper) is module
    assert state_dicts.compiled_module(module) is None
    assert list(map(state_dicts.bare_key, wrapper.state_dict())) == ["weight"]


def test_torchrec_s_wrapper_adds_a_known_part_to_keys():
    wrapper = DistributedModelParallel.__new__(DistributedModelParallel)  # no process group
    nn.Module.__init__(wrapper)
    wrapper._dmp_wrapped_module = module = nn.Linear(1, 1, bias=False)
    assert wrapper.module is module
    keys = nn.Module.state_dict(wrapper)
    assert list(map(state_dicts.bare_key, keys)) == ["weight"]


def test_extra_state_and_load_hooks_are_told():
    class WithExtraState(nn.Linear):
        def get_extra_state(self):
            return 1

    module = WithExtraState(1, 1, bias=False)
    assert list(map(state_dicts.is_extra_state, module.state_dict())) == [False, True]
    assert not state_dicts.has_load_hooks(module)
    module.register_load_state_dict_pre_hook(print)
    assert state_dicts.has_load_hooks(module)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_s_index_leads_to_a_tensor_s_bytes(tmp_path):
    values = torch.arange(6.0)
    dcp.save({"values": values, "step": 3}, checkpoint_id=tmp_path, no_dist=True)
    index = state_dicts.load_metadata((tmp_path / ".metadata").read_bytes())
    place = index.storage_data[dcp.metadata.MetadataIndex("values", [0])]
    assert not place.transform_descriptors
    saved = (tmp_path / place.relative_path).read_bytes()[place.offset :][: place.length]
    storage = torch.load(io.BytesIO(saved), "meta", weights_only=True).untyped_storage()
    assert saved[state_dicts.offset_in_file(storage) :].startswith(values.numpy().tobytes())


def test_an_index_that_names_other_code_is_refused():
    with pytest.raises(pickle.UnpicklingError, match=r"GLOBAL builtins\.print "):
        state_dicts.load_metadata(pickle.dumps(print))
