"""The reward gate. A rollout is untrusted code, so the work is split among processes.

    caller   `gate`, `lines`, `cache`, `feedback`; `crew` hands orders to `local` or `cluster` workers
    parent   `parent` imports torch once, and forks the workers
    worker   `worker` reads and screens the answer (`source`, `screen`, `allowed`), validates what the sandboxes
             send (`records`, `references`, `plans`, `terms`) and judges it
    sandbox  `sandbox` forks one for each of `jobs`, under `confinement`: `tasks` lowers a reference to a Spec,
             and `rollout` runs a rollout and sends a Plan
    timer    `timing` runs a verified Plan on a GPU through `runner`

The caller's side never imports torch, and never forks.
"""
