"""What only the compiled code can tell: that a launch builds and fits, and how its threads are ordered."""
