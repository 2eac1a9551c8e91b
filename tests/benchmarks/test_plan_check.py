"""How `benchmarks.plan_check` joins the profiles of its rounds."""

from msgspec import structs

from benchmarks.plan_check import fastest_of
from tests.support.profiles import imagined_profile


def test_slow_moments_in_different_rounds_leave_the_profile_as_it_is():
    profile = imagined_profile(split=1e-5)
    slow_steps = [structs.replace(each, seconds=2 * each.seconds, context=7) for each in profile.decode]
    rounds = [imagined_profile(split=3e-5), structs.replace(profile, decode=slow_steps, round_trip=1.0)]
    assert fastest_of(rounds) == fastest_of(rounds[::-1]) == profile
