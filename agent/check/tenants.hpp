#pragma once

#include "agent/check/plan.hpp"
#include "agent/worker/pool.hpp"

// Who else is on a GPU, and when it is left to them.
namespace gpuproof {

// Takes our own workers out of NVML's processes. `earlier` is what this check has read so far.
void keep_only_tenants(Nvml& nvml, const Guest& earlier, const Pool& pool);

LeftAlone reason_to_leave(const Device& device, const Plan& plan, const Guest& guest, bool has_context);

bool disturbs_tenants(const Plan& plan);

// The GPUs and instances with memory in use and no process listed.
std::vector<NvmlDevice*> with_ownerless_memory(Guest& guest);

// Where NVML says nothing of a GPU, its worker has to look at how much of its memory is in use.
bool must_look_for_tenant(const Device& device, const Plan& plan, const Guest& guest);

}  // namespace gpuproof
