"""`pdserve plan` sizes a manifest's memory and its fleet, from the times that `pdserve profile` measures."""

from pathlib import Path
from typing import Annotated, get_args

import typer

from pdserve_api.errors import UserError
from pdserve_api.spec import Topology
from pdserve_cli.extras import require_worker_extra
from pdserve_cli.options import Overrides

_MAX_GPU_GIB = 4096

_Manifest = Annotated[Path, typer.Argument(help="A manifest, as YAML or JSON.")]
_GpuMemory = Annotated[
    float | None,
    typer.Option(
        metavar="GIB",
        help="Each GPU's memory. A tenth is left for activations.",
        show_default="from the card or the node selector",
    ),
]
_Seconds = float | None


def plan(
    file: _Manifest,
    overrides: Overrides = None,
    gpu_memory: _GpuMemory = None,
    card: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The GPU, such as H200.", show_default="from the node selector"),
    ] = None,
    profile: Annotated[
        Path | None,
        typer.Option(help="What `pdserve profile` wrote.", show_default="the card's shipped profile"),
    ] = None,
    rate: Annotated[
        float | None, typer.Option(help="Find the fewest GPUs for so many requests a second.")
    ] = None,
    gpus: Annotated[int | None, typer.Option(help="Find the highest rate for so many GPUs.")] = None,
    prompt_tokens: Annotated[
        str | None, typer.Option(metavar="N[-N]", help="A prompt's length, or a range such as 500-3500.")
    ] = None,
    output_tokens: Annotated[
        str | None, typer.Option(metavar="N[-N]", help="A reply's length, or a range.")
    ] = None,
    shared_prefix: Annotated[
        int | None, typer.Option(metavar="N", help="The tokens that all prompts start with.")
    ] = None,
    images: Annotated[
        int | None, typer.Option(metavar="N", help="The new images in each request, beside its text.")
    ] = None,
    image_size: Annotated[
        str | None, typer.Option(metavar="WxH", help="Their size in pixels.", show_default="1280x720")
    ] = None,
    ttft: Annotated[_Seconds, typer.Option(metavar="SECONDS", help="The target for the first token.")] = None,
    itl: Annotated[
        _Seconds, typer.Option(metavar="SECONDS", help="The target for a reply's mean time between tokens.")
    ] = None,
    pause: Annotated[
        _Seconds, typer.Option(metavar="SECONDS", help="A target for a reply's longest time between tokens.")
    ] = None,
    handoff: Annotated[
        float | None,
        typer.Option(
            metavar="GB/S",
            help="Assume that each GPU of a split fleet moves KV at this rate.",
            show_default="as measured",
        ),
    ] = None,
) -> None:
    """Size a manifest's weights and caches, and its fleet. Fetches only config.json.

    It warns if a rank cannot hold its weights and its cache. A warning does not change the exit code. Given
    --rate or --gpus, the lengths, --ttft and --itl, it simulates each topology and says which to run. It
    then exits with 1 if none meets the targets. It needs the worker extra.
    """
    _check_gpu_memory(gpu_memory)
    if card and profile:
        raise UserError("a profile names its own card, so give only one of --card and --profile")
    require_worker_extra("plan needs")
    from pdserve_cli.plan.hardware import known_gpu, profiled_gpu
    from pdserve_cli.plan.question import read_question
    from pdserve_cli.plan.recommendation import recommend
    from pdserve_cli.plan.report import report
    from pdserve_cli.plan.sizes import plan_deployment
    from pdserve_tools.plan.profile import read_profile

    question = read_question(
        rate, gpus, prompt_tokens, output_tokens, shared_prefix, ttft, itl, pause, handoff, images, image_size
    )
    measured = read_profile(profile) if profile else None
    gpu = profiled_gpu(measured) if measured else known_gpu(card, gpu_memory) if card else None
    sized = plan_deployment(file, overrides or [], gpu_memory, gpu)
    print(report(sized), flush=True)
    if question:
        text, is_met = recommend(sized, question, measured)
        print(f"\n{text}")
        raise typer.Exit(0 if is_met else 1)


def profile(
    file: _Manifest,
    output: Annotated[
        Path, typer.Option(help="The file to write. An earlier profile is kept under a number.")
    ] = Path("profile.json"),
    overrides: Overrides = None,
    measure: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TOPOLOGY[=URL]",
            help="A topology to start here, or the router of an idle deployment of it, with one worker of "
            "each role and no speculation. May be repeated, and must include colocated.",
            show_default="all three",
        ),
    ] = None,
    card: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The GPU behind the URLs, or cpu.", show_default="this machine's"),
    ] = None,
    gpu_memory: _GpuMemory = None,
) -> None:
    """Time a manifest's steps and handoffs, for `plan`.

    It serves the manifest in each topology in turn, and times requests. The API key for a URL comes from
    PDSERVE_API_KEY. It needs the worker extra.
    """
    _check_gpu_memory(gpu_memory)
    require_worker_extra("profile needs")
    from pdserve_cli.plan.measure import read_topologies, write_profile

    urls = read_topologies(measure or get_args(Topology))
    write_profile(file, overrides or [], urls, card, gpu_memory, output)
    print(f"Wrote {output}")


def _check_gpu_memory(gib: float | None) -> None:
    if gib is not None and not 0 < gib <= _MAX_GPU_GIB:
        raise UserError(f"--gpu-memory is in GiB, above 0 and at most {_MAX_GPU_GIB}; it is {gib:g}")
