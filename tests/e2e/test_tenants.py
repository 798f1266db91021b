"""A GPU is left to a tenant that NVML does not list, and is not taken for busy when it only looks so."""

import pytest
from product import cause
from sysroot import lay_out

LIST_FAILS = "fail=nvmlDeviceGetComputeRunningProcesses"
JETSON = f"integrated=1,{LIST_FAILS},fail=nvmlDeviceGetMemoryInfo,error=3"


@pytest.mark.parametrize(
    "settings",
    [
        "hidden-tenant=300",
        "mig=1,hidden-tenant=300",
        "hidden-tenant=300,freeing=531",
        "freeing=531,fail=nvmlDeviceGetMemoryInfo#4",
        "hidden-tenant=300,fail=nvmlDeviceGetHandleByIndex#2",
        "mig=1,hidden-tenant=300,fail=nvmlDeviceGetMigDeviceHandleByIndex#8",
        "hidden-tenant=1200,numa=1",
        "hidden-tenant=300,fail=nvmlDeviceGetMemoryInfo#2",
        "hidden-tenant=1200,fail=nvmlDeviceGetMemoryInfo",
        LIST_FAILS,
        f"tenant=300,{LIST_FAILS},error=3",
        "tenant=1100,fail=nvmlInit",
    ],
)
def test_full_leaves_a_gpu_that_may_have_a_tenant(guest, settings):
    guest.simulate(settings)
    assert cause(guest.check("--level", "full")) == "gpu_busy"
    assert not guest.calls("cuMemAlloc")
    assert guest.check("--level", "full", "--force")["status"] == "OK"


@pytest.mark.parametrize(
    "settings",
    [
        "display=400",
        "hidden-tenant=20",
        "hidden-tenant=500,numa=1",
        "freeing=531",
        "gpus=2,freeing=531@1",
        f"{LIST_FAILS},error=3",
        "fail=nvmlInit",
        JETSON,
    ],
)
def test_full_runs_on_a_gpu_that_only_looks_used(guest, settings):
    guest.simulate(settings)
    assert guest.check("--level", "full")["status"] == "OK"


def test_second_look_at_one_gpu_does_not_forget_the_tenant_of_another(guest):
    guest.simulate("gpus=2,tenant=300@0,freeing=531@1,fail=nvmlDeviceGetHandleByIndex#3")
    report = guest.check("--level", "full")
    assert cause(report) == "gpu_busy" and [gpu["checked"] for gpu in report["gpus"]] == [False, True]


def test_nvml_is_read_after_the_load_although_the_second_look_ran_out_of_time(guest):
    guest.simulate("gpus=2,freeing=531@1,hang=nvmlDeviceGetSerial#3")
    guest.check("--level", "full", "--device", "0", "--timeout", "12s")
    assert [gpu for _, _, gpu in guest.calls("nvmlDeviceGetSerial")] == ["0", "1", "0", "0", "1"]


@pytest.mark.parametrize("settings", ["hidden-tenant=2048", "hidden-tenant=2048,numa=1", f"tenant=2048,{LIST_FAILS}"])
def test_a_gpu_that_an_unlisted_tenant_fills_is_busy_and_not_broken(guest, settings):
    guest.simulate(settings)
    status, report = guest.serve().healthz()
    assert (status, cause(report), guest.calls("cuCtxCreate")) == (200, "gpu_busy", [])
    assert cause(guest.check()) == "gpu_busy"


def test_the_page_cache_in_a_grace_hoppers_memory_is_no_tenant(guest):
    lay_out(
        guest.folder / "root", {"files": {"sys/devices/system/node/node1/meminfo": "Node 1 FilePages:  1228800 kB"}}
    )
    guest.simulate("hidden-tenant=1200,numa=1")
    assert guest.check("--level", "full")["status"] == "OK"
