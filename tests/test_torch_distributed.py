"""DDP and FSDP2 on gloo ranks, and the train step on one. The checks are in torch_ranks.py."""

from functools import partial

import pytest
import ranks
import torch
from torch_helpers import Tied, loss_of, tokens, train

import talweg as tw

launch = partial(ranks.launch, "torch_ranks.py")


def test_four_ranks_save_and_lose_one_and_two_ranks_go_on(tmp_path):
    launch("four", 4, tmp_path)
    launch("two", 2, tmp_path)


def test_two_ranks_equal_one_process(tmp_path):
    launch("pair", 2, tmp_path, forked=False)


def test_three_ranks_equal_one_process(tmp_path):
    launch("three", 3, tmp_path)


@pytest.mark.parametrize("micro_batches", [1, 5])
@pytest.mark.parametrize("clip", [None, tw.Clip(0.1), tw.Clip(0.1, per_replica=True)])
def test_the_train_step_on_one_device_is_the_plain_loop(clip, micro_batches):
    models = Tied(torch.float64), Tied(torch.float64)
    optimizers = [tw.torch.Optimizer(model, tw.Recipe(tw.SGD(0.5), clip=clip)) for model in models]
    step = tw.torch.train_step(
        lambda model, batch: loss_of(model, batch["tokens"]),
        models[0],
        optimizers[0],
        micro_batches=micro_batches,
    )
    for index in range(3):
        expected = loss_of(models[1], tokens(index)).detach()
        train(models[1], optimizers[1], [index])
        norm = torch.nn.utils.get_total_norm([x.grad for x in models[1].parameters()])
        torch.testing.assert_close(step({"tokens": tokens(index)}), (expected, norm))
    torch.testing.assert_close(*(model.state_dict() for model in models))


def test_the_train_step_names_what_is_wrong():
    model = Tied()
    optimizer = tw.torch.Optimizer(model, tw.SGD())
    with pytest.raises(TypeError, match=r"needs a talweg\.torch\.Optimizer, got SGD"):
        tw.torch.train_step(loss_of, model, torch.optim.SGD(model.parameters()))
    with pytest.raises(ValueError, match="micro_batches must be"):
        tw.torch.train_step(loss_of, model, optimizer, micro_batches=0)
    with pytest.raises(ValueError, match="2 examples cannot make 3"):
        tw.torch.train_step(loss_of, model, optimizer, micro_batches=3)(tokens(0, 2))
    with pytest.raises(ValueError, match="must return one number"):
        tw.torch.train_step(lambda model, x: model(x), model, optimizer)(tokens(0))
    assert optimizer.stats()["step"] == 0
