"""The hooks that hand an optimiser its gradients as they arrive, and the step that they open."""

import gc
import threading
import warnings
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from talweg.torch import _modes
from talweg.torch._in_backward import refusals, tied_heads
from talweg.torch._in_backward.step import Lookup, OpenStep
from talweg.torch._step.executor import Executor
from talweg.torch._step.interrupts import Uninterrupted

if TYPE_CHECKING:
    from talweg.torch._optimizer import Optimizer

_ACTIVE: "weakref.WeakSet[BackwardHooks]" = weakref.WeakSet()

_WARY_STEPS = 3
"""For this many steps at the start, the gradients' values are checked as well as their versions.

A scaler and `grad.data` change a gradient without a new version, but do so from the first step.
"""


class BackwardHooks:
    """The hooks on an optimiser's parameters, which update them as their gradients arrive.

    They last as long as the optimiser that owns them, and do not keep it alive.
    """

    def __init__(self, optimizer: "Optimizer", heads: Sequence[nn.Module]) -> None:
        self._optimizer: Optimizer = weakref.proxy(optimizer)
        self._step: OpenStep | None = None
        self._lookups: weakref.WeakKeyDictionary[Executor, Lookup] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()
        self._accumulating, self._finished = False, 0
        self._hook = partial(_on_arrival, weakref.ref(self))
        self._on_params: dict[Tensor, RemovableHandle] = {}
        self._on_heads = [head.register_forward_hook(tied_heads.AddInPlace()) for head in heads]
        self.follow_groups()
        _ACTIVE.add(self)

    def __del__(self) -> None:
        self.remove()
        if self._step and self._step.has_written:
            warnings.warn(
                "an optimiser with in_backward=True was dropped after a backward pass in which it "
                "had updated some of the weights, and before the step() that updates the rest",
                RuntimeWarning,
                stacklevel=1,
            )

    def remove(self) -> None:
        for handle in (*self._on_params.values(), *self._on_heads):
            handle.remove()
        self._on_params, self._on_heads = {}, []

    def follow_groups(self) -> None:
        """Hook the parameters that are in the groups now, and no others."""
        params = {x for group in self._optimizer.param_groups for x in group["params"]}
        for param in self._on_params.keys() - params:
            self._on_params.pop(param).remove()
        for param in params - self._on_params.keys():
            if param.is_leaf and param.is_floating_point() and not param.is_inference():
                trained = param.requires_grad  # torch hooks no frozen tensor, but it may thaw
                handle = param.requires_grad_().register_post_accumulate_grad_hook(self._hook)
                self._on_params[param.requires_grad_(trained)] = handle

    def is_contested(self) -> bool:
        """Whether the next gradient would open a step on parameters that another has hooked too."""
        return self._step is None and not self._accumulating and self._has_rival()

    def receive(self, param: Tensor) -> None:
        if self._accumulating or (grad := param.grad) is None:
            return
        if torch.is_grad_enabled():
            self.refuse(
                "backward(create_graph=True), whose graph needs the weights as they are. Run it "
                "under optimizer.accumulating(), or use torch.autograd.grad"
            )
        with self._lock, self._closing_on_error():
            self._step = self._step or self._open()
            self._step.receive(param, grad)

    def finish(self) -> Tensor | None:
        """The rest of the step. Gives the gradients' norm, if a train step has asked for it."""
        optimizer, training = self._optimizer, self._optimizer._training
        with self._closing_on_error():
            if self._step is None:  # any gradients have come by other ways, or not at all
                if all(x.grad is None for group in optimizer.param_groups for x in group["params"]):
                    self._checked_executor()
                    return None
                self._step = self._open()
            step = self._step
            training.counter.check_whole()
            left = step.check(optimizer._executor())
            self._finished += 1
            with Uninterrupted():
                try:
                    norm = step.finish(left)
                finally:
                    training.stamp(optimizer.param_groups)
                    if not training.counter.damage:
                        self._step = None
        if not step.has_the_settings_of(training):
            raise RuntimeError(
                "under in_backward=True, a group's lr or another setting changed between "
                "backward() and step(). The step has been finished with the settings that it "
                "began with. Change them before backward() or after step()"
            )
        return norm

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        self.close("accumulating()")
        before, self._accumulating = self._accumulating, True
        try:
            yield
        finally:
            self._accumulating = before

    def close(self, caller: str) -> None:
        """Abandon an open step for `caller`, which needs a whole one. Raise if it has written."""
        if self._step and self._step.has_written:
            self._optimizer._training.counter.check_whole()
            raise RuntimeError(
                f"under in_backward=True, {caller} cannot come between backward() and step(): some "
                "weights have been updated already. Call step() first. After a backward pass that "
                "failed or was interrupted, that applies the gradients which did arrive"
            )
        self._step = None

    def reset(self) -> None:
        """Forget an open step and its gradients, because another state has been loaded."""
        for param in self._step.executor.params if self._step else ():
            param.grad = None
        self._step = None

    def refuse(self, what: str) -> NoReturn:
        """Raise for something that no step here can serve, and which spoils one that is open."""
        refusal = refusals.refusal(what)
        if self._step and self._step.has_written:
            raise self._step.failure(str(refusal))
        self._step = None
        raise refusal

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        """A step that fails before it has written leaves nothing behind."""
        try:
            yield
        except Exception:
            if self._step and not self._step.has_written:
                self._step = None
            raise

    def _open(self) -> OpenStep:
        optimizer, executor = self._optimizer, self._checked_executor()
        if executor not in self._lookups:
            self._lookups[executor] = Lookup(executor)
        return OpenStep(
            optimizer._training,
            executor,
            self._lookups[executor],
            measure=optimizer._request is not None,
            wary=self._finished < _WARY_STEPS,
        )

    def _checked_executor(self) -> Executor:
        optimizer, training = self._optimizer, self._optimizer._training
        _modes.refuse_graph_capture()
        training.counter.check_whole()
        training.read(optimizer.param_groups, optimizer.state)
        refusals.check_alone(training.process_group, training.parameters.params)
        self.follow_groups()
        if self._has_rival():
            raise refusals.refusal(
                "two optimisers on one parameter. Drop the other, with any scheduler that holds "
                "it, or set its in_backward to False"
            )
        training.include_thawed()
        executor = optimizer._executor()
        training.check_steppable(optimizer.param_groups)
        return executor

    def _has_rival(self) -> bool:
        mine = self._on_params.keys()
        return any(x is not self and not mine.isdisjoint(x._on_params) for x in list(_ACTIVE))


@torch.compiler.disable  # compiled code may call backward()
def _on_arrival(reference: "weakref.ref[BackwardHooks]", param: Tensor) -> None:
    if (hooks := reference()) and hooks.is_contested():
        del hooks
        gc.collect()  # either optimiser may have been dropped, and linger in a cycle
    if hooks := reference():
        hooks.receive(param)
