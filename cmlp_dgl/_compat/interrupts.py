"""Re-raise an interrupt that Python discarded.

A signal handler runs inside whatever Python code is executing. In a finalizer or a ctypes
callback, which DGL runs for each array, its exception cannot propagate: Python passes it to
`sys.unraisablehook` and continues, so Ctrl-C or SIGTERM would be lost.
"""

import signal
import sys
import threading
import traceback
from types import FrameType
from typing import Any, NoReturn


def install_unraisable_hook() -> None:
    """Re-raise discarded interrupts. All other exceptions go to the previous hook."""
    previous_hook = sys.unraisablehook

    def handle_unraisable(unraisable: Any) -> None:
        # The frame that triggered the finalizer. An atexit callback has none.
        frame = sys._getframe().f_back
        if frame is not None and _is_interrupt(unraisable.exc_value):
            _raise_in_frame(unraisable.exc_value, frame)
        else:
            previous_hook(unraisable)

    sys.unraisablehook = handle_unraisable


def _is_interrupt(error: BaseException | None) -> bool:
    """Return whether `error` ends the program, or was raised by the program's signal handler."""
    if error is None or threading.current_thread() is not threading.main_thread():
        return False
    if isinstance(error, KeyboardInterrupt | SystemExit):
        return True
    handlers = map(signal.getsignal, (signal.SIGINT, signal.SIGTERM))
    handler_codes = [getattr(handler, "__code__", None) for handler in handlers]
    return any(frame.f_code in handler_codes for frame, _ in traceback.walk_tb(error.__traceback__))


def _raise_in_frame(error: BaseException, frame: FrameType) -> None:
    """Raise `error` at the next instruction of `frame`.

    Sending the signal again would raise it inside the hook, where it is discarded too. The
    exception of a trace function propagates into the traced frame, and turns tracing off.
    """

    def raise_error(*_: object) -> NoReturn:
        raise error

    frame.f_trace = raise_error
    frame.f_trace_opcodes = True
    sys.settrace(lambda *_: None)  # enables `f_trace`, and traces no new frame
