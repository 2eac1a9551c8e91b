from types import SimpleNamespace

from pdserve_worker.serving.load_meter import LoadMeter


def test_overlapping_steps_are_charged_once_and_idle_time_not_at_all(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("pdserve_worker.serving.load_meter.time", clock)
    meter = LoadMeter()

    def record(launched_at, ended_at, streams=0, chunks=()):
        clock.monotonic = lambda: ended_at
        result = SimpleNamespace(decoded=[SimpleNamespace(samples=[1, 2])] * streams)
        meter.record(
            SimpleNamespace(decoding=[None] * streams, chunks=chunks, images=[]), result, launched_at
        )

    record(10, 13, chunks=[SimpleNamespace(stop=8, is_last=False), SimpleNamespace(stop=5, is_last=True)])
    record(20, 50, streams=1)  # it compiled a kernel
    record(21, 51, streams=1)
    record(50, 52, streams=2)
    record(51, 56, streams=40)
    load = meter.load()
    assert (load.seconds, load.prefill_seconds, load.prompts, load.prompt_tokens) == (56, 3, 1, 5)
    assert (load.decode_seconds, load.decode_steps, load.stream_steps, load.decoded_tokens) == (36, 4, 44, 88)
    assert load.base_step_seconds == 1
