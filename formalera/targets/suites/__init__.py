"""The task format of SOL-ExecBench and FlashInfer-Bench: a definition, its workloads and a solution, all JSON."""
