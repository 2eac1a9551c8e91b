"""Random prompts, loads and cancels against a model of what the ranks hold."""

import random

import pytest

from pdserve_api.image_processors import ImageSpan
from pdserve_worker.cache.allocator import PageAllocator
from pdserve_worker.scheduling.chunks import ChunkQueue
from pdserve_worker.scheduling.images import MOST_UNFINISHED, ImageScheduler
from pdserve_worker.scheduling.prefill import PrefillScheduler
from pdserve_worker.sequence import Encoding, Sequence
from tests.support.workers import make_request

BUDGET, CAPACITY, LARGEST = 16, 60, 40
PIECES = [b"first", b"second", b"third"]


def random_sequence(draw, is_whole):
    images, length = [], draw.randrange(30)
    for number in draw.choices(range(1, LARGEST + 1, 4), k=draw.randrange(5)):
        images.append(ImageSpan(bytes([number]), "", (number, 1), length, length + number, 0, is_whole))
        length += number + draw.choice([0, 1, 25])
    return Sequence(make_request([5] * max(1, length), images=images))


@pytest.mark.parametrize("is_whole", [False, True])
def test_every_prompt_ends_and_finds_its_embeddings_within_the_limits(is_whole):
    for seed in range(40):
        draw, loading, shares, pieces = random.Random(seed), [], {}, {}

        def abandon(image, loading=loading):
            loading[:] = [each for each in loading if each is not image]

        images = ImageScheduler(CAPACITY, lambda span: 3 * span.size[0], loading.append, abandon)
        queue = ChunkQueue(allocator := PageAllocator(2000, 4), BUDGET)
        live = [random_sequence(draw, is_whole) for _ in range(12)]
        for sequence in live:
            sequence.image_gate = images
            assert allocator.reserve(sequence, allocator.pages_for(sequence.context_length))
            queue.add(sequence)
        while live:
            images.streams_wait = draw.random() < seed / 40
            step, spent = images.end_step(queue.take()), 0
            assert step or loading, "it is stuck"
            for each in step.images:
                if isinstance(each, Encoding):
                    pieces[each.digest] = pieces.get(each.digest, []) + each.pixels
                    assert not each.share or pieces[each.digest] == PIECES
                    spent += round((each.share - shares.get(each.digest, 0)) * 3 * each.size[0])
                    shares[each.digest] = each.share
            for sequence, start, stop in step.chunks:
                needed = [each for each in sequence.request.images if each.start < stop and start < each.stop]
                assert all(shares[each.digest] == 1 for each in needed)
                assert not is_whole or all(each.stop == stop for each in needed)
                spent += stop - start
            assert sum(len(each.pixels) for each in step.images if isinstance(each, Encoding)) <= 1
            assert spent <= BUDGET + 2 * LARGEST * is_whole
            for each in step.images:
                if not isinstance(each, Encoding):
                    del shares[each.digest], pieces[each.digest]
            assert sum(digest[0] for digest in shares) < CAPACITY + LARGEST
            assert len(loading) + sum(share < 1 for share in shares.values()) <= MOST_UNFINISHED
            for chunk in step.chunks:
                queue.commit(chunk)
            ended = [chunk.sequence for chunk in step.chunks if chunk.is_last]
            for sequence in {*ended, *draw.sample(live, draw.random() < 0.02)}:
                queue.discard(sequence)
                images.release(sequence)
                live.remove(sequence)
            if loading and draw.random() < 0.5:
                loading.pop(draw.randrange(len(loading))).pixels = PIECES


def loaded_at_once(streams_wait=False):
    images = ImageScheduler(10**6, lambda span: 20, lambda image: setattr(image, "pixels", [b""]), print)
    images.streams_wait = streams_wait
    queue = ChunkQueue(allocator := PageAllocator(2000, 4), BUDGET)

    def add(owner, spans, length, is_whole=False):
        own = [ImageSpan(f"{owner} {each}".encode(), "", (1, 1), *each, 0, is_whole) for each in spans]
        sequence = Sequence(make_request([5] * length, images=own, tenant=owner))
        sequence.image_gate = images
        assert allocator.reserve(sequence, allocator.pages_for(length))
        queue.add(sequence)
        return sequence

    return add, lambda budget=None: images.end_step(queue.take(budget))


@pytest.mark.parametrize(
    "spans", [[(at, at + 1) for at in range(300)], [(999, 1000)]], ids=["many images", "a late one"]
)
def test_long_prompts_do_not_keep_the_places_for_images_from_another_tenant(spans):
    add, take = loaded_at_once()
    for owner in range(MOST_UNFINISHED):
        add(str(owner), spans, 1000)
    for _ in range(20):
        take()
    short = add("another", [(0, 2)], 3)
    assert any(chunk.sequence is short and chunk.is_last for _ in range(20) for chunk in take().chunks)


def test_a_whole_image_does_not_join_the_step_that_its_tower_has_filled():
    add, take = loaded_at_once()
    add("", [(0, 14)], 14, is_whole=True)
    assert [[chunk[1:] for chunk in take().chunks] for _ in range(3)] == [[], [], [(0, 14)]]


def test_beside_streams_no_step_takes_as_much_as_text_of_that_length_would():
    add, take = loaded_at_once(streams_wait=True)
    add("", [(2, 9)], 10)
    steps = [take() for _ in range(5)]
    assert [[each.share for each in step.images] for step in steps] == [[0.4], [0.8], [1], [], []]
    assert [[chunk[1:] for chunk in step.chunks] for step in steps] == [[], [], [], [(0, 5)], [(5, 10)]]


@pytest.mark.parametrize("tenant", ["slow", "another"])
def test_prompts_whose_images_are_loading_keep_no_other_from_getting_pages(tenant):
    images = ImageScheduler(10**6, lambda span: 20, lambda image: None, print)
    scheduler = PrefillScheduler(PageAllocator(2000, 4), BUDGET)
    for number in range(9):
        span = ImageSpan(bytes([number]), "", (1, 1), 0, BUDGET, 0, False)
        scheduler.add(slow := Sequence(make_request([5] * (BUDGET + 1), images=[span], tenant="slow")))
        slow.image_gate = images
    scheduler.add(text := Sequence(make_request([5] * 20 * BUDGET, tenant=tenant)))
    assert scheduler.begin_step().chunks == [(text, 0, BUDGET)]
    assert scheduler.waiting == 8  # the others would only take pages


def test_beside_streams_a_prompt_that_fits_one_step_takes_four():
    add, take = loaded_at_once(streams_wait=True)
    add("", [(0, 95)], 100)
    assert [chunk.stop for _ in range(6) for chunk in take(128).chunks] == [25, 50, 75, 100]
