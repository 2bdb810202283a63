import pytest

from tests.support import *


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_short_seeded_stress_run_passes_every_check():
    command = [sys.executable, "-m", "tests.stress", "--resizes", "1600", "--seed", "1"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-5000:]
    assert "All checks passed." in done.stdout
