#include "probes/gpu/victory_memory.hpp"

#include <cstring>
#include <future>

namespace gpuproof::victory {
namespace {

std::future<std::unique_ptr<Vectors>> filled_ahead;

std::unique_ptr<Vectors> filled_vectors() {
  auto vectors = std::make_unique_for_overwrite<Vectors>();
  for (const Part& part : parts) {
    const std::span<float> both = std::span(vectors->inputs).subspan(part.place, 2 * part.size);
    fill_inputs(both.first(part.size), both.last(part.size), part.first);
  }
  std::memset(vectors->result.data(), 0xff, sizeof vectors->result);
  return vectors;
}

}  // namespace

// Under a process limit, std::async leaves the work to whoever asks for the result.
void fill_vectors_ahead() { filled_ahead = std::async(filled_vectors); }

PinnedVectors::PinnedVectors(bool may_register) : own_(filled_ahead.valid() ? filled_ahead.get() : filled_vectors()) {
  try {
    if (may_register) registered_.emplace(own_.get(), sizeof(Vectors));
  } catch (const Fault&) {  // NOLINT(bugprone-empty-catch)
    // Not every platform registers memory. If the driver or the GPU is at fault, the calls that follow fail too.
  }
  if (registered_) return;
  allocated_.emplace(1).span().front() = *own_;
  own_.reset();
}

}  // namespace gpuproof::victory
