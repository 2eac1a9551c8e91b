import gc

from pdserve_worker.sequence import Sequence
from tests.support.workers import make_request


def test_the_collector_walks_no_context():
    request = make_request([5] * 1000, emitted=[6] * 1000)
    sequences = [Sequence(request), Sequence(request)]
    sequences[0].tokens += [7] * 1000
    contexts = [request.prompt, request.emitted, *(each.tokens for each in sequences)]
    assert [len(each) for each in contexts if not gc.is_tracked(each)] == [1000, 1000, 3000, 2000]
