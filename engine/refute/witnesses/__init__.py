"""From an obligation to a fault: `search` proposes calls, `confirm` replays them, and `evidence` words the finding."""
