"""The caller's side of the gate. It never imports torch, and never forks."""
