"""talweg's schedules, for any torch optimiser."""

from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from talweg._config import WrongType
from talweg.schedules import Schedule


class Scheduler(LRScheduler):
    """Sets each group's rate to its first value times `schedule(step)`. Step it after every update.

    Like `LambdaLR` it saves its place and not its schedule, so a resumed run may take a longer one.

    Args:
        optimizer: Any torch optimiser.
        schedule: One of `talweg.schedules`.
        last_epoch: The index of the last step taken, as in torch's schedulers. With −1, it starts.

    Examples:
        >>> optimizer = torch.optim.SGD(nn.Linear(4, 2).parameters(), lr=0.1)
        >>> scheduler = tw.torch.Scheduler(optimizer, tw.schedules.LinearDecay(steps=2))
        >>> optimizer.step()
        >>> scheduler.step()
        >>> scheduler.get_last_lr()
        [0.05]
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, schedule: Schedule, last_epoch: int = -1
    ) -> None:
        if not isinstance(schedule, Schedule):
            raise WrongType(f"expected one of talweg.schedules, got {schedule!r}")
        self.schedule = schedule
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float | torch.Tensor]:
        factor = self.schedule(self.last_epoch)
        return [lr * factor for lr in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        """The scheduler's step and first rates, to save beside the optimiser's state."""
        return {key: x for key, x in super().state_dict().items() if key != "schedule"}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a saved step.

        It also puts the rates back, so it does not matter whether the optimiser is loaded first.

        Args:
            state_dict: What `state_dict()` gave.
        """
        saved, present = len(state_dict["base_lrs"]), len(self.optimizer.param_groups)
        if saved != present:
            raise ValueError(f"the state has {saved} parameter groups, the optimiser {present}")
        factor = self.schedule(state_dict["last_epoch"])
        rates = [lr * factor for lr in state_dict["base_lrs"]]
        super().load_state_dict(state_dict | {"_last_lr": rates})
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            if isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(float(rate))  # a compiled step holds on to this very tensor
            else:
                group["lr"] = rate
