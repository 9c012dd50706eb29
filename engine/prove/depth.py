"""Terms are as deep as the longest chain of operations. A proof that outgrows the stack starts again on a large one."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from functools import partial, wraps
from typing import Concatenate, ParamSpec

from formalera.domains.core.budget import deep_recursion
from formalera.domains.core.limits import LIMITS
from formalera.domains.terms.printing import show
from formalera.engine.ir.plan import Trace
from formalera.engine.ir.signature import Signature
from formalera.engine.ir.verdict import Verdict

P = ParamSpec("P")
Judge = Callable[Concatenate[Trace, Signature, P], Verdict]
_FRAME_BYTES = 1024  # Of the C stack. Only the pages that are used take memory.


def _on_a_large_stack(attempt: Callable[[], Verdict]) -> Verdict | None:
    """None if even that is too small, or the system has no room for it."""
    outcome: Future[Verdict | None] = Future()

    def run() -> None:
        try:
            outcome.set_result(attempt())
        except RecursionError:
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=copy_context().run, args=(run,), daemon=True)
    with deep_recursion(LIMITS.chain_depth):
        usual = threading.stack_size(LIMITS.chain_depth * _FRAME_BYTES)
        try:
            thread.start()
        except RuntimeError:
            return None
        finally:
            threading.stack_size(usual)
        thread.join()
    return outcome.result()


def however_deep(judge: Judge[P]) -> Judge[P]:
    @wraps(judge)
    def judged(trace: Trace, signature: Signature, /, *args: P.args, **kwargs: P.kwargs) -> Verdict:
        attempt = partial(judge, trace, signature, *args, **kwargs)
        with suppress(RecursionError), deep_recursion(LIMITS.recursion_depth):
            return attempt()
        reason = f"a chain of operations is too long to follow {LIMITS.cite('chain_depth')}"
        return _on_a_large_stack(attempt) or Verdict("UNKNOWN", None, show(signature.domain), reason=reason)

    return judged
