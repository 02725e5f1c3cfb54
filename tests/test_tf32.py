"""Roots, bases and Muon's float32 rounds, where products may be rounded to TF32 as on a GPU."""

import threading
from functools import partial
from operator import attrgetter

import numpy as np
import pytest
import torch
from harness import error, problem, run, start
from torch.utils._python_dispatch import TorchDispatchMode

import talweg as tw
from talweg.ops.torch_precision import full_precision

BY_BACKEND = hasattr(torch.backends, "fp32_precision")  # the switches of torch 2.9 and later
CUDA = torch.backends.cuda.matmul
SWITCHES = {
    "allow_tf32": lambda: setattr(CUDA, "allow_tf32", True),
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
}
if BY_BACKEND:
    SWITCHES["for CUDA"] = lambda: setattr(CUDA, "fp32_precision", "tf32")
    SWITCHES["for all"] = lambda: setattr(torch.backends, "fp32_precision", "tf32")
    SWITCHES["old and new"] = lambda: (SWITCHES["medium"](), SWITCHES["for all"]())
FACTORS = {"mm": (0, 1), "bmm": (0, 1), "baddbmm": (1, 2), "baddbmm_": (1, 2)}

PARAMS, GRADS = problem({"w": (24, 40)}, steps=6)
GRADS = [{"w": grad["w"] * np.arange(1.0, 41) ** -0.7} for grad in GRADS]


@pytest.fixture(autouse=True)
def torchs_defaults():
    yield
    torch.set_float32_matmul_precision("highest")
    for switch in (torch.backends, CUDA, torch.backends.mkldnn.matmul) if BY_BACKEND else ():
        switch.fp32_precision = "none"


def rounded(x):
    """To the ten bits that TF32 keeps of a mantissa."""
    return ((x.view("int32") + 0x1000) & -0x2000).view("float32")


def tf32_is_on():
    return CUDA.fp32_precision == "tf32" if BY_BACKEND else CUDA.allow_tf32


class LikeCuda(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        args = list(args)
        for i in FACTORS.get(function.overloadpacket.__name__, ()) if tf32_is_on() else ():
            if args[i].dtype == torch.float32:
                args[i] = torch.from_numpy(rounded(args[i].numpy()))
        return function(*args, **kwargs or {})


def all_switches():
    def attempt(read):
        try:
            return read()
        except (RuntimeError, AttributeError):  # it is too new, or disagrees with another
            return None

    newer = ("fp32_precision", "cuda.matmul.fp32_precision", "mkldnn.matmul.fp32_precision")
    reads = [partial(attrgetter(name), torch.backends) for name in newer]
    return list(map(attempt, [torch.get_float32_matmul_precision, lambda: CUDA.allow_tf32, *reads]))


@pytest.mark.parametrize("switch", SWITCHES.values(), ids=SWITCHES)
def test_every_switch_is_turned_off_and_put_back_even_after_an_error(switch):
    switch()
    before = all_switches()
    assert tf32_is_on()
    with pytest.raises(KeyError), full_precision():
        assert all_switches()[:2] == ["highest", False] and not tf32_is_on()
        raise KeyError
    assert all_switches() == before


@pytest.mark.skipif(not BY_BACKEND, reason="this torch has one switch")
def test_an_inherited_setting_stays_inherited():
    SWITCHES["for all"]()
    with full_precision():
        pass
    torch.backends.fp32_precision = "ieee"
    assert not tf32_is_on()


def test_float16_is_summed_in_float32_and_cublas_then_gets_its_leave_back():
    with full_precision():
        assert not CUDA.allow_fp16_reduced_precision_reduction
    assert CUDA.allow_fp16_reduced_precision_reduction


def test_a_thread_that_finishes_first_leaves_the_other_its_precision():
    SWITCHES["high"]()
    first, second = full_precision(), full_precision()
    first.__enter__()
    (thread := threading.Thread(target=second.__enter__)).start()
    thread.join()
    first.__exit__(None, None, None)
    assert not tf32_is_on()
    second.__exit__(None, None, None)
    assert tf32_is_on()


@pytest.mark.parametrize("path", ["torch-fused", "torch-eager"])
@pytest.mark.parametrize("root", ["minimax", "newton"])
def test_shampoos_roots_converge_in_torch(root, path):
    SWITCHES["allow_tf32"]()
    rule = tw.Shampoo(root=root, refresh_every=2, relative_damping=1e-4)
    with LikeCuda(), start(path, rule, PARAMS) as training:
        for grads in GRADS:
            training.step(grads)
        assert training.stats()["root_failures"] == 0
    # The other products of a step still follow the switch.
    assert (
        1e-4 < error(training.params(), run("numpy", rule, PARAMS, GRADS, "float64"), PARAMS) < 0.02
    )
    assert tf32_is_on()


def test_soaps_bases_stay_orthogonal_in_torch():
    SWITCHES["allow_tf32"]()
    with LikeCuda(), start("torch-fused", tw.SOAP(refresh_every=100), PARAMS) as training:
        for grads in GRADS[:2]:
            training.step(grads)
    basis = training.optimizer.state[training.values["w"]]["right_basis"][0].double()
    assert (basis.T @ basis - torch.eye(40)).abs().max() < 1e-5


@pytest.mark.parametrize("path", ["torch-fused", "torch-eager"])
def test_muons_float32_is_not_tf32_in_torch(path):
    rule = tw.Muon(0.1, rounds=6, precision="float32")
    expected = run(path, rule, PARAMS, GRADS)
    SWITCHES["high"]()
    with LikeCuda():
        np.testing.assert_equal(run(path, rule, PARAMS, GRADS), expected)


@pytest.mark.parametrize("method", ["eigh", "newton", "minimax"])
def test_inverse_root_converges_in_torch(method):
    a = torch.tensor(GRADS[0]["w"] @ GRADS[0]["w"].T, dtype=torch.float32)
    SWITCHES["high"]()
    with LikeCuda():
        assert tw.linalg.inverse_root(a, 4, method=method).residual < 2e-3


def test_jax_asks_for_full_precision_in_every_product():
    import jax

    params = {"w": jax.numpy.ones((4, 12))}
    for rule in (tw.Shampoo(root="minimax"), tw.SOAP(), tw.Muon(precision="float32")):
        tx = tw.jax.optimizer(rule, warn=False)
        with jax.default_matmul_precision("tensorfloat32"):
            text = jax.jit(tx.update).lower(params, tx.init(params), params).as_text()
        products = [line for line in text.splitlines() if "dot_general" in line]
        assert products and all("[HIGHEST, HIGHEST]" in line for line in products)


@pytest.mark.parametrize(
    ("rule", "path", "tolerance"),
    [
        (tw.Shampoo(root="minimax", refresh_every=2, relative_damping=1e-4), "keras-eager", 0.02),
        (tw.Shampoo(root="newton", refresh_every=2, relative_damping=1e-4), "keras-xla", 0.02),
        (tw.Muon(0.1, rounds=6, precision="float32"), "keras-xla", 1e-4),
    ],
)
def test_tensorflow_keeps_full_precision_on_an_accelerator(rule, path, tolerance, monkeypatch):
    import tensorflow as tf

    from talweg.ops.tensorflow import TensorFlowOps

    def to_tf32(x):
        if x.dtype != tf.float32:
            return x
        bits = tf.bitwise.bitwise_and(tf.bitcast(x, tf.int32) + 0x1000, -0x2000)
        return tf.bitcast(bits, tf.float32)

    matmul = tf.matmul
    monkeypatch.setattr(tf, "matmul", lambda a, b, **kw: matmul(to_tf32(a), to_tf32(b), **kw))
    monkeypatch.setattr(TensorFlowOps, "on_accelerator", lambda self, x: True)
    with start(path, rule, PARAMS) as training:
        for grads in GRADS:
            training.step(grads)
        assert training.stats()["root_failures"] == 0
    assert (
        error(training.params(), run("numpy", rule, PARAMS, GRADS, "float64"), PARAMS) < tolerance
    )
