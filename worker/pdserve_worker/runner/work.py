"""Writes what the device needs for one pass as a single upload: its entries, and the table's changes."""

import struct
from array import array
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from pdserve_api.wire import GREEDY_BELOW, Sampling
from pdserve_kernels.interface.requests import BIASED, FROM_TABLE, IN_PROMPT, PENALISED, STOPS, Column, Entry
from pdserve_worker.runner.image_work import ImageWork
from pdserve_worker.runner.shapes import Need, Shape
from pdserve_worker.sequence import NO_GUESS, Guess, Sequence, SlotCopy

_INT32_MAX = 2**31 - 1
_CHOICE_STRIDE = 0x9E3779B97F4A7C15
_NO_ADAPTERS: Mapping[str, int] = {}
_OPTIONS = struct.Struct("=fiffqffffiii")  # from `Column.TEMPERATURE` to `Column.ADAPTER`


class Geometry(NamedTuple):
    """The sizes of a request table."""

    scratch_slot: int
    page_tokens: int
    context: int
    vocab_size: int

    @property
    def pages(self) -> int:
        return -(-self.context // self.page_tokens)


class Work(Struct, array_like=True):
    """One pass of one data-parallel group. A rank needs nothing else to run it."""

    shape: Shape
    upload: bytes  # int32: entries, given tokens, updates of the rows, and updates by token
    sizes: tuple[int, int, int]  # of the parts after the entries
    sequences: int  # without padding
    samples: int
    recounted: list[int]  # slots whose counts and biases start at zero
    cleared: list[int] = []  # slots whose state does
    restores: list[SlotCopy] = []
    saves: list[SlotCopy] = []
    top: int | None = None  # how many alternatives each sample reports; None: no logprobs
    scored: list[tuple[int, int, int]] = []  # rows that score their next token: the first, how many, the top
    images: ImageWork | None = None


class WorkBuilder:
    """Collects the sequences of one pass."""

    def __init__(
        self,
        geometry: Geometry,
        sent: dict[int, tuple[list[int], int]],
        adapter_slots: Mapping[str, int] = _NO_ADAPTERS,
    ) -> None:
        """`sent` outlives it. It has each slot's list of pages, and how many of them the table has."""
        self.rows = self.samples = self.sequences = 0
        self.reads_all_rows = False  # and not only those that a step samples
        self._geometry = geometry
        self._sent = sent
        self._adapter_slots = adapter_slots
        self._most_rows = self._most_pages = 0
        self._entries: list[int] = []
        self._given: list[int] = []
        self._updates: list[int] = []
        self._token_updates: list[bytes] = []
        self._recounted: list[int] = []

    @property
    def sample_counts(self) -> list[int]:
        return self._entries[Entry.SAMPLES :: len(Entry)]

    @property
    def need(self) -> Need:
        row_counts = None if self.reads_all_rows else self._entries[Entry.ROWS :: len(Entry)]
        return Need(self.rows, self.sequences, self._most_rows, self._most_pages, row_counts)

    def add(self, slot: int, rows: int, samples: int, start: int, given_start: int, given: list[int]) -> None:
        firsts = self.rows, self.samples, len(self._given)
        self._entries += (slot, rows, samples, start, given_start, len(given), *firsts)
        self._given += given
        self.rows += rows
        self.samples += samples
        self.sequences += 1
        if rows > self._most_rows:
            self._most_rows = rows

    def add_decoding(self, sequences: list[Sequence], guesses: Mapping[Sequence, Guess]) -> None:
        """Updates and adds them, with every row sampled. It inlines `add`, as a device may be waiting."""
        entries, given, sent = self._entries, self._given, self._sent
        row, ahead, most_rows, most_pages = self.rows, self.samples - self.rows, 1, 0
        for sequence in sequences:
            drafts, start, guess = guesses.get(sequence, NO_GUESS)
            slot, rows, first = sequence.slot, 1 + drafts, len(given)
            pages, count = sent.get(slot, (None, 0))
            if pages is not sequence.pages or count < len(pages):
                self.update(sequence)
            elif count > most_pages:
                most_pages = count
            if sequence.steps > 1:  # only the device knows where an earlier step leaves it
                entries += (slot, rows, rows, FROM_TABLE, start, len(guess), row, row + ahead, first)
            else:
                start = len(sequence.tokens) - 1
                entries += (slot, rows, rows, start, start, 1 + len(guess), row, row + ahead, first)
                given.append(sequence.tokens[start])
            given += guess
            row += rows
            if rows > most_rows:
                most_rows = rows
        self.rows, self.samples, self.sequences = row, row + ahead, self.sequences + len(sequences)
        self._most_rows = max(self._most_rows, most_rows if sequences else 0)
        self._most_pages = max(self._most_pages, most_pages)

    def update(self, sequence: Sequence) -> None:
        """Brings its row up to date. A sequence gets a new list of pages whenever it gets a slot."""
        pages, count = self._sent.get(sequence.slot, (None, 0))
        if pages is not sequence.pages:
            self._admit(sequence)
            count = 0
        if count < len(sequence.pages):
            self.send_pages(sequence.slot, sequence.pages, count)
        elif count > self._most_pages:
            self._most_pages = count

    def send_pages(self, slot: int, pages: list[int], first: int = 0) -> None:
        new = pages[first : self._geometry.pages]
        self._set(slot, Column.PAGES + first, new)
        self._sent[slot] = pages, len(pages)
        self._most_pages = max(self._most_pages, len(pages))

    def finish(self, shape: Shape, *, in_blocks: bool = False) -> Work:
        """Pads to `shape`. `in_blocks` samples all rows, and orders the samples by row, then by sequence."""
        sequences, samples, piece = self.sequences, self.samples, min(shape.most_rows, self._geometry.context)
        scratch = self._geometry.scratch_slot
        while self.rows < shape.rows:
            rows = min(piece, shape.rows - self.rows)
            self.add(scratch, rows, rows * in_blocks, 0, 0, [])
        entries = array("i", self._entries)
        entries += array("i", (scratch, 0, 0, 0, 0, 0, self.rows, 0, 0)) * (shape.sequences - self.sequences)
        if in_blocks:
            entries[Entry.FIRST_SAMPLE :: len(Entry)] = array("i", range(shape.sequences))
        by_token = b"".join(self._token_updates)
        upload = b"".join([entries, array("i", self._given), array("i", self._updates), by_token])
        sizes = len(self._given), len(self._updates), len(by_token) // entries.itemsize
        return Work(shape, upload, sizes, sequences, samples, self._recounted)

    def _set(self, slot: int, column: int, values: "list[int] | array[int]") -> None:
        updates = [slot] * (3 * len(values))
        updates[1::3], updates[2::3] = range(column, column + len(values)), values
        self._updates += updates

    def _admit(self, sequence: Sequence) -> None:
        request, sampling = sequence.request, sequence.request.sampling
        repetition = sampling.repetition_penalty
        is_penalised = bool(sampling.presence_penalty or sampling.frequency_penalty or repetition != 1)
        # A grammar's mask keeps to `min_tokens` itself.
        is_early = request.grammar is None and sequence.emitted < request.min_tokens
        options = _OPTIONS.pack(
            *sampling_values(sampling),
            *(repetition, 1 / repetition, sampling.presence_penalty, sampling.frequency_penalty),
            min(len(request.prompt) + request.min_tokens, _INT32_MAX) * is_early,
            PENALISED * is_penalised | BIASED * bool(sampling.logit_bias),
            self._adapter_slots[request.adapter] if request.adapter else 0,
        )
        self._set(sequence.slot, Column.TEMPERATURE, array("i", options))
        if is_penalised or is_early or sampling.logit_bias:
            self._recounted.append(sequence.slot)
            self._token_updates.append(_token_updates(sequence, self._geometry.vocab_size))


def sampling_values(sampling: Sampling) -> tuple[float, int, float, float, int]:
    """Returns the temperature, top-k, top-p, min-p and seed as the ops take them."""
    temperature = sampling.temperature * (sampling.temperature >= GREEDY_BELOW)
    seed = (sampling.seed + sampling.choice * _CHOICE_STRIDE + 2**63) % 2**64 - 2**63
    return temperature, min(sampling.top_k, _INT32_MAX), sampling.top_p, sampling.min_p, seed


def _token_updates(sequence: Sequence, vocab_size: int) -> bytes:
    request, bias = sequence.request, sequence.request.sampling.logit_bias
    tokens, prompt = np.frombuffer(sequence.packed_tokens(), np.int32), len(request.prompt)
    row = np.zeros(2 * vocab_size, np.int32)
    if request.sampling.repetition_penalty != 1:
        row[tokens[:prompt]] = IN_PROMPT
    np.add.at(row, tokens[prompt:], 1)
    row[[token for token in request.stop_token_ids if 0 <= token < vocab_size]] |= STOPS
    row[vocab_size:].view(np.float32)[list(bias)] = list(bias.values())
    columns = (row != 0).nonzero()[0]
    return (
        np.stack([np.full_like(columns, sequence.slot), columns, row[columns]], 1).astype(np.int32).tobytes()
    )
