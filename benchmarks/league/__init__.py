"""The league: how much sooner an entrant reaches tuned AdamW's loss on each built-in workload."""
