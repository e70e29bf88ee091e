"""The guard lets correct programs through, whatever else one rank does."""

import pytest

from tests.support import harmless


@pytest.mark.parametrize("mesh", range(len(harmless.MESHES)))
def test_random_programs_with_a_bystander_raise_no_alarm_and_give_the_plain_values(mesh):
    harmless.check(range(12 * mesh, 12 * (mesh + 1)))
