"""Work that would not fit is refused before it starts, by whichever limit applies."""

import numpy as np
import pytest
from support import ROOT, launch, load, rollouts, save

from offline_rl.compute import devices, memory
from offline_rl.errors import InputError


@pytest.mark.parametrize(
    ("membership", "folder", "limit", "usage", "stat"),
    [
        ("0::/job/step", "job", "memory.max", "memory.current", "inactive_file"),
        ("4:memory:/job/step", "memory/job", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    ],
)
def test_the_limit_of_a_cgroup_above_this_process_counts(membership, folder, limit, usage, stat, tmp_path, monkeypatch):
    (tmp_path / folder / "step").mkdir(parents=True)
    for name, text in {limit: 5000, usage: 3000, "memory.stat": f"{stat} 1000"}.items():
        (tmp_path / folder / name).write_text(f"{text}\n")
    (tmp_path / "own").write_text(membership)
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own")
    assert memory.free_on_host() == 3000
    with pytest.raises(InputError, match="data.npz needs .* of memory"):
        load(dataset=save(**rollouts("Pendulum-v1", 1)))


def test_a_limit_on_the_address_space_counts():
    code = "import psutil; from offline_rl.compute.memory import *; p = psutil.Process()"
    code += "; p.rlimit(psutil.RLIMIT_AS, [p.memory_info().vms + 10**8] * 2); print(free_on_host())"
    assert 5e7 < float(launch("-c", code, PYTHONPATH=str(ROOT)).communicate()[0]) <= 1e8


def test_the_devices_limit_is_compared_with_the_devices_need(monkeypatch):
    monkeypatch.setattr(memory, "device_limit", lambda: 1500)
    memory.require_memory("Data", on_host=4000, on_device=1000)
    with pytest.raises(InputError, match="of device memory"):
        memory.require_memory("Data", on_host=0, on_device=2000)


def test_held_out_rows_share_the_devices_one_copy_of_the_data():
    data = devices.on_every_device(load(dataset=save(**rollouts("Pendulum-v1", 4)), validation_fraction=0.25)[1], 1)
    assert data.train.observations is data.validation.observations
    assert not np.isin(data.validation.rows, data.train.rows).any()
