"""The life of a child process: it reports its failure, and does not outlive its parent."""

import ctypes
import gc
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from socket import socket

from pronk_engine.channel import Channel, ChannelClosed
from pronk_engine.errors import StartupError
from pronk_engine.messages import Failed

_PR_SET_PDEATHSIG = 1  # from <linux/prctl.h>


def run_child(main: Callable[[Channel, list[Channel]], None]) -> None:
    """Calls `main` with the channel to the parent and those to other children, as `Processes` passed them."""
    parent_pid, *descriptors = map(int, sys.argv[1:])
    die_with(parent_pid)
    # systemd signals every process of a service, and the parent needs its children until it has drained.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for descriptor in descriptors:
        # A compiler that inherited a channel would hold it open after this process died.
        os.set_inheritable(descriptor, False)
    parent, *peers = (Channel(socket(fileno=descriptor)) for descriptor in descriptors)
    with reporting_failure(parent):
        main(parent, peers)
    # Wait to be killed. To exit would fail the other children too, and bury the first cause under theirs.
    threading.Event().wait()


@contextmanager
def reporting_failure(parent: Channel) -> Iterator[None]:
    """Sends an exception to the parent in place of raising it. The parent sees a peer's death for itself."""
    with suppress(ChannelClosed):
        try:
            yield
        except ChannelClosed:
            raise
        except StartupError as error:
            parent.send(Failed(str(error), None))
        except Exception as error:
            parent.send(Failed(f"{type(error).__name__}: {error}", traceback.format_exc()))


def calm_collector() -> None:
    """Call it once warm. A full collection can take 100 ms, and by default one step's objects may set one off."""
    gc.freeze()
    gc.set_threshold(100_000)


def die_with(parent_pid: int) -> None:
    """Leaves that to the kernel. A process that is stopped, or stuck with the interpreter's lock, cannot end itself."""
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)):
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_PDEATHSIG) failed")
    if os.getppid() != parent_pid:  # it went before that
        os._exit(1)
