"""The reward gate. A rollout is untrusted code, so the work is split among processes.

    server/    `formalera serve`: one caller, which others reach over HTTP
    client/    The caller: `Gate`, with a cache and workers or with a server. It never imports torch, and never forks.
    service/   A warm parent imports torch once and forks the workers. A worker screens an answer, has sandboxes
               run it, validates what they send and judges that.
    sandbox/   A confined process for each job: lowering a reference, tracing a rollout or compiling a kernel
    screen/    What a rollout's text may contain
    messages   What they all say to each other

Imports run down this list. A verified Plan is timed by `formalera.timing`, in a process of its own.
"""
