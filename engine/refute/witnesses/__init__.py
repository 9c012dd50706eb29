"""From a suspicion to a fault: `search` proposes scenes, `confirm` replays them, `extent` says how far it goes."""
