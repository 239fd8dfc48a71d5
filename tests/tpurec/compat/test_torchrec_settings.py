"""What `compat.torchrec_settings` takes for granted."""

import torch
import torchrec
from torchrec.distributed import fbgemm_qcomm_codec as codecs
from torchrec.distributed.model_parallel import DefaultDataParallelWrapper
from torchrec.distributed.planner import storage_reservations as reservations
from torchrec.optim import GradientClipping, GradientClippingOptimizer, KeyedOptimizerWrapper

from tpurec.compat import torchrec_settings as settings


def test_a_collection_tells_its_keys_and_takes_a_device():
    config = torchrec.EmbeddingBagConfig(5, 4, "t", feature_names=["a", "b"])
    bags = torchrec.EmbeddingBagCollection([config])
    assert settings.keys_and_widths(bags) == (["a", "b"], [4, 4])
    settings.set_device(bags, torch.device("meta"))
    assert bags.device.type == "meta"


def test_a_clipping_wrapper_tells_its_limit_and_can_be_paused():
    weight = torch.nn.Parameter(torch.zeros(1))
    keyed = KeyedOptimizerWrapper({"weight": weight}, lambda ps: torch.optim.SGD(ps, lr=1.0))
    wrapper = GradientClippingOptimizer(keyed, GradientClipping.NORM, 0.5)
    clipper = settings.clipper_of(wrapper)
    assert clipper == settings.Clipper(frozenset([weight]), 2.0, 0.5, wrapper=wrapper)
    clipper.report(torch.tensor(7.0))
    assert wrapper.last_total_grad_norm == 7
    weight.grad = torch.tensor([4.0])
    with settings.not_clipping(wrapper):
        wrapper.step()
    assert weight.item() == -4
    by_value = settings.clipper_of(GradientClippingOptimizer(keyed, GradientClipping.VALUE, 0.5))
    assert (by_value.order, by_value.max_value) == (None, 0.5)


def test_reservations_tell_their_bytes():
    given = [
        reservations.FixedAbsoluteStorageReservation(30),
        reservations.FixedPercentageStorageReservation(0.25),
        reservations.HeuristicalStorageReservation(0.25, parameter_multiplier=3),
        reservations.HeuristicalStorageReservation(0.25, dense_tensor_estimate=1),
    ]
    assert [settings.reserved_bytes(each, 1000, 10) for each in given] == [30, 250, 280, 251]


def test_compression_of_gradients_and_exchanges_is_seen():
    assert settings.only_averages(DefaultDataParallelWrapper())
    assert not settings.only_averages(DefaultDataParallelWrapper(allreduce_comm_precision="fp16"))
    made = codecs.get_qcomm_codecs(codecs.QCommsConfig(forward_precision=codecs.CommType.FP16))
    assert [settings.precision_of(c) for c in (made.forward, made.backward)] == ["FP16", "FP32"]
