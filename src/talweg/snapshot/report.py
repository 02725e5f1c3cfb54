"""What an import has done."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ImportReport:
    """Says which parameters went on from a snapshot, and which did not. Print it for a summary.

    Args:
        kept: The optimiser's parameters that took their state from the snapshot.
        fresh: Those that start afresh, each with the reason.
        unused: The snapshot's parameters that the optimiser does not have.
        notes: Whatever else was left out, started anew or converted with some loss.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 2))
        >>> snapshot = tw.torch.export_state(tw.torch.Optimizer(model, tw.AdamW()))
        >>> muon = tw.torch.Optimizer(model, tw.Muon())
        >>> print(tw.torch.import_state(muon, snapshot, strict=False))
        3 parameters keep their state.
        0.weight starts afresh: its rule was adamw and is now muon.
    """

    kept: tuple[str, ...]
    fresh: dict[str, str]
    unused: tuple[str, ...]
    notes: tuple[str, ...]

    def __str__(self) -> str:
        keep = "parameter keeps its" if len(self.kept) == 1 else "parameters keep their"
        lines = [f"{len(self.kept)} {keep} state."]
        lines += [f"{name} starts afresh: {reason}." for name, reason in self.fresh.items()]
        lines += [f"The snapshot's {name} is not used." for name in self.unused]
        return "\n".join([*lines, *(f"Note: {note}." for note in self.notes)])
