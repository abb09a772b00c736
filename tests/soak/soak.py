"""Runs 16 client processes against `quire serve`, and kills and freezes them at random.

The clients decode, speculate, export and import over a cache with a host tier. They check every
row, and themselves cancel, go silent and disconnect. At the end half of them are frozen for good,
so that only keepalive can free their pages. The run passes if no row was
wrong, nothing is held at the end, and the server's memory was flat.
"""

import collections
import contextlib
import faulthandler
import itertools
import multiprocessing
import os
import pathlib
import random
import signal
import sys
import tempfile
import time

import numpy
from serving import eventually, serve

from quire.client import Client

CLIENTS = 16
STEP_TIMEOUT = 1.0
MAX_GROWTH = 1.1
SERVER_FLAGS = [
    "--dtype=fp32",
    "--allow-shm",
    "--host-cache-size=32MiB",
    "--keepalive=10",
    "--max-session-pages=96",
    f"--step-timeout={STEP_TIMEOUT}",
]


def values_of(tokens, layer):
    """One number for each token, which depends on all the tokens up to it."""
    hashes = itertools.accumulate(tokens, lambda state, token: (state * 31 + token + layer) % 1009)
    return numpy.fromiter(hashes, numpy.float32) / 1009


def attend(open_step, layer, lineages):
    """Attends for the last `count` tokens of each (tokens, count), and checks the rows.

    With Q of zero, a row is the mean of the values up to its token.
    """
    new = numpy.concatenate([values_of(tokens, layer)[-count:] for tokens, count in lineages])
    means = numpy.concatenate(
        [
            (values_of(tokens, layer).cumsum() / numpy.arange(1, len(tokens) + 1))[-count:]
            for tokens, count in lineages
        ]
    )
    q, k = (numpy.zeros((len(new), heads, 64), numpy.float32) for heads in (4, 2))
    out = open_step.attend(layer, q, k, k + new[:, None, None])
    assert abs(out - means[:, None, None]).max() < 1e-3, "a row is wrong"


def step(session, held, batch, pause=0.0):
    lineages = [(held[sequence] + tokens, len(tokens)) for sequence, tokens in batch.items()]
    with session.begin_step(batch) as open_step:
        for layer in range(2):
            attend(open_step, layer, lineages)
            time.sleep(pause)
    for sequence, tokens in batch.items():
        held[sequence] += tokens


def speculate(session, held, sequence, rng):
    """A root with two children, of which the second has a child. Keeps the way to one of them."""
    drafts, paths = rng.sample(range(100), 4), [[0], [0, 1], [0, 2], [0, 2, 3]]
    lineages = [(held[sequence] + [drafts[index] for index in path], 1) for path in paths]
    masks = [sum(1 << index for index in path) for path in paths]
    accepted = rng.randrange(len(paths))
    with session.begin_step({sequence: drafts}, tree_masks={sequence: masks}) as open_step:
        for layer in range(2):
            attend(open_step, layer, lineages)
        open_step.commit(paths=[paths[accepted]])
    held[sequence] = lineages[accepted][0]


def move(session, held, sequence, rng):
    """Copies a sequence through an export, slowly enough to be killed on the way."""

    def pieces(export):
        for piece in export:
            for start in range(0, len(piece), 100_000):
                time.sleep(0.05 * rng.random())
                yield piece[start : start + 100_000]

    with session.export_sequence(sequence) as export:
        copy, length = session.import_sequence(pieces(export))
    assert length == len(held[sequence])
    held[copy] = list(held[sequence])


def take_turn(session, held, rng):
    choice = rng.random()
    if not held or choice < 0.1:
        prompt = list(range(first := rng.randrange(100), first + rng.randrange(12, 300)))
        sequence, cached = session.admit(prompt)
        held[sequence] = prompt[:cached]
        step(session, held, {sequence: prompt[cached:]})
        return "prefills"
    sequence = rng.choice(list(held))
    if choice < 0.15:
        held[session.fork(sequence)] = list(held[sequence])
        return "forks"
    if choice < 0.25:
        del held[sequence]
        session.free(sequence)
        return "frees"
    if choice < 0.35:
        speculate(session, held, sequence, rng)
        return "trees"
    if choice < 0.39:
        move(session, held, sequence, rng)
        return "moves"
    pause = 1.5 * STEP_TIMEOUT if choice < 0.395 else 0
    step(session, held, {name: [rng.randrange(100)] for name in held}, pause)
    return "decodes"


def note(events, word):
    with open(events, "a") as file:
        print(word, file=file)


def run_client(target, seed, events):
    faulthandler.enable()
    rng = random.Random(seed)
    while True:
        with contextlib.suppress(ConnectionError, TimeoutError), Client(target) as client:
            session, held = client.session(transport=rng.choice(["inline", "shm"])), {}
            for _ in range(rng.randrange(1, 200)):
                try:
                    note(events, take_turn(session, held, rng))
                except MemoryError:
                    note(events, "refusals")
                    if held:
                        session.free(held.popitem()[0])
                except LookupError:
                    note(events, "expiries")
                time.sleep(0.1 * rng.random())
            if rng.random() < 0.5:
                session.close()
            else:  # Closing the connection cancels the stream, with a step open.
                with contextlib.suppress(MemoryError):
                    session.begin_step({session.admit()[0]: [1]})
                note(events, "disconnections")


def resident_mib(process):
    pages = int(pathlib.Path(f"/proc/{process.pid}/statm").read_text().split()[1])
    return pages * 4096 / 2**20


def soak(server, seconds, events, clients):
    """Returns the server's resident memory at each second."""
    rng, seeds, frozen, memory = random.Random(0), itertools.count(), {}, []

    # Importing for each new client would take more of the processor than the clients do.
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["quire.client", "quire._numpy"])

    def start():
        process = processes.Process(target=run_client, args=(server.target, next(seeds), events))
        process.start()
        return process

    clients += [start() for _ in range(CLIENTS)]
    for second in range(seconds):
        time.sleep(1)
        assert server.process.poll() is None, server.log()
        statuses = [client.exitcode for client in clients if not client.is_alive()]
        assert not statuses, f"clients ended with {statuses} after {second} s"
        memory.append(resident_mib(server.process))
        index, choice = rng.randrange(CLIENTS), rng.random()
        if choice < 0.3:
            clients[index].kill()
            clients[index].join()
            clients[index] = start()
            note(events, "kills")
        elif choice < 0.45:
            os.kill(clients[index].pid, signal.SIGSTOP)
            frozen[index] = second + rng.choice([2, 5, 30])
            note(events, "freezes")
        for index in [index for index, until in frozen.items() if until == second]:
            os.kill(clients[index].pid, signal.SIGCONT)
    for index, client in enumerate(clients):
        os.kill(client.pid, signal.SIGSTOP if index % 2 else signal.SIGKILL)
    return memory


def main(seconds=600):
    clients = []
    with serve(*SERVER_FLAGS, pages=512) as server, tempfile.NamedTemporaryFile("r") as events:
        try:
            memory = soak(server, int(seconds), events.name, clients)
            with Client(server.target) as client:
                eventually(lambda: client.stats().sessions == 0, seconds=60)
                stats = client.stats()
        finally:
            for process in clients:
                process.kill()
                process.join()
        counts = collections.Counter(events.read().split())

    peaks = [max(quarter) for quarter in numpy.array_split(memory, 4)]
    print(", ".join(f"{count} {event}" for event, count in counts.most_common()))
    print("Peak resident MiB in each quarter:", *(f"{peak:.1f}" for peak in peaks))
    print(f"At the end: {stats.pages_in_use} pages in use, {stats.sessions} sessions")
    print(f"The host tier took {stats.saved_pages} pages and gave back {stats.loaded_pages}")
    assert min(counts["decodes"], counts["trees"], counts["moves"], stats.loaded_pages) > 0
    assert (stats.pages_in_use, stats.sequences, stats.sessions, stats.queued_calls) == (0, 0, 0, 0)
    assert peaks[3] <= MAX_GROWTH * peaks[1], "the server's memory grows"


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Leaves no frozen client behind.
    main(*sys.argv[1:])
