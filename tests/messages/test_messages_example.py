import re

import pytest

from examples import potential


def test_the_potential_learns_and_conserves_energy(capsys, tmp_path):
    pytest.importorskip("matplotlib")
    picture = tmp_path / "potential.png"
    sizes = "--side 1 --crystals 8 --training-steps 60 --dynamics-steps 40"
    potential.main([*sizes.split(), "--plot", str(picture)])
    printed = capsys.readouterr().out
    first_loss, last_loss = map(float, re.search(r"loss (\S+) -> (\S+)", printed).groups())
    potential_range, total_range = map(float, re.search(r"varies by (\S+), .* by (\S+)", printed).groups())
    assert last_loss < first_loss / 2 and total_range < potential_range / 20
    assert picture.read_bytes().startswith(b"\x89PNG")
