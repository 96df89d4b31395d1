"""Shares a model's caches and steps among sequences.

There is no thread of its own. Whichever reader lacks a token makes the next step for everybody, and
the others find their tokens waiting.
"""

import threading
import traceback
from collections.abc import Iterable

from delegate.llm.decoding import Decoder
from delegate.llm.sequence import Sequence, Slot
from delegate.program import Program

_MOST_UNREAD = 32  # tokens; a sequence then sits out until its reader has taken them all


def is_far_ahead(sequence: Sequence) -> bool:
    """Whether its reader, who awaits each token, has left too many unread."""
    return sequence.streams and len(sequence.tokens) - sequence.read >= _MOST_UNREAD


class Scheduler:
    def __init__(self, program: Program, decoder: Decoder) -> None:
        self.tokens_read = 0
        self._program, self._decoder = program, decoder
        self._slots = list(decoder.slots)  # the least recently seated comes first
        self._active: list[Sequence] = []  # replaced, never changed: the decoder keeps it
        self._joining: dict[Sequence, None] = {}
        self._lock = threading.Lock()
        self._step_ended = threading.Condition(self._lock)
        self._stepping: int | None = None  # the thread that is making a step

    def step(self, wanted: Iterable[Sequence]) -> None:
        """Makes one step, or waits for the one under way. It may give `wanted` no token yet."""
        program_lock, thread = self._program._locked(), threading.get_ident()
        try:
            with self._lock:
                for sequence in wanted:
                    if not sequence.is_active:
                        self._joining[sequence] = None
                if self._stepping not in (None, thread):
                    self._step_ended.wait()
                    return
                self._stepping = thread
            with program_lock:
                self._step()
        finally:
            if self._stepping == thread:
                with self._lock:
                    self._stepping = None
                    self._step_ended.notify_all()

    def _step(self) -> None:
        try:
            self._decoder.notice_other_callers()
            for sequence in self._active:
                if sequence.is_over or is_far_ahead(sequence):
                    self._leave(sequence)
            if self._joining:
                self._admit()
            if self._active:
                self._decoder.step(self._active)
            return
        except BaseException as error:
            self._recover(error)
        for sequence in self._active:
            self._retry_alone(sequence)

    def _recover(self, error: BaseException) -> None:
        self._decoder.recover()
        traceback.clear_frames(error.__traceback__)  # which hold tensors on the GPU
        if not isinstance(error, Exception):  # such as Ctrl-C, which is no sequence's fault
            raise error

    def _retry_alone(self, sequence: Sequence) -> None:
        """The GPU does not say which row made a call fail, and it may have been one that left."""
        count = len(sequence.tokens)
        try:
            while len(sequence.tokens) == count and not sequence.is_over:
                self._decoder.step([sequence], looks_ahead=False)
        except BaseException as error:
            self._recover(error)
            sequence.error, sequence.is_over = error, True

    def _admit(self) -> None:
        for sequence in list(self._joining):
            if not (sequence.is_over or sequence.is_active):
                if sequence.slot is None:
                    slot = self._free_slot(sequence.tokens) or self._slot_to_evict()
                    if slot is None:
                        continue
                    if slot.owner:
                        self._leave(slot.owner)
                    self._decoder.seat(sequence, slot)
                    self._slots.remove(slot)
                    self._slots.append(slot)
                self._active, sequence.is_active = [*self._active, sequence], True
            del self._joining[sequence]

    def _leave(self, sequence: Sequence) -> None:
        sequence.is_active = False
        self._active = [other for other in self._active if other.is_active]

    def _free_slot(self, tokens: list[int]) -> Slot | None:
        """The one that holds the most of the prompt. If that is under half, as when two chats share
        only their opening, it is kept for its own chat's next turn, and the oldest is taken."""
        free = [slot for slot in self._slots if slot.owner is None or slot.owner.is_over]
        shared = {slot: self._decoder.reusable(slot, tokens) for slot in free}
        best = max(free, key=shared.__getitem__, default=None)
        return free[0] if best and 2 * shared[best] < len(tokens) else best

    def _slot_to_evict(self) -> Slot | None:
        """That of the sequence whose reader is furthest behind. One that has had no token since it
        got its slot is spared, or two long prompts could evict each other for ever."""
        unread = {
            slot: len(owner.tokens) - owner.read
            for slot in self._slots
            if (owner := slot.owner) and len(owner.tokens) > owner.seated_at
        }
        return max(unread, key=unread.__getitem__, default=None)
