"""The modules of a KernelBench problem and of its solutions: how they are built, and what they hold."""
