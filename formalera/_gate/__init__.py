"""The reward gate. A rollout is untrusted code, so the work is split among processes.

    caller   `gate`, `lines`, `cache`, `feedback`; `crew` hands orders to `local` or `cluster` workers
    parent   `parent` imports torch once, and forks the workers
    worker   `worker` lowers the task (`tasks`), reads and screens the answer (`source`, `screen`, `allowed`),
             validates what comes back (`plans`, `terms`) and judges it
    sandbox  `sandbox` forks one for each rollout; under `confinement`, `rollout` runs it and sends a Plan
    timer    `timing` runs a verified Plan on a GPU through `runner`

The caller's side never imports torch, and never forks.
"""
