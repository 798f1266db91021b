#include "probes/gpu/victory_verifier.hpp"

#include <algorithm>
#include <array>
#include <chrono>
#include <system_error>

namespace gpuproof::victory {
namespace {

// Moves memory out of this core's own caches. The GPU's next result would have to take each line from there, which
// slows it by a third. It is only a hint, and a CPU that does not know it does nothing.
void demote([[maybe_unused]] std::span<const float> slice) {
#ifdef __x86_64__
  constexpr unsigned line = 64 / sizeof(float);
  for (unsigned i = 0; i < slice.size(); i += line) asm volatile("cldemote (%0)" : : "r"(&slice[i]));
#endif
}

}  // namespace

Verifier::Verifier(std::span<float> result, unsigned threads) : result_(result) {
  try {
    while (threads_.size() < threads) threads_.emplace_back([this] { work(); });
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
    // Under a process limit the caller's thread does the rest.
  }
}

Verifier::~Verifier() {
  dismissed_ = true;
  begin();
}

void Verifier::begin() {
  wanted_ += slices;
  wanted_.notify_all();
}

void Verifier::arrived(unsigned slice_count) { arrived_ = wanted_ - slices + slice_count; }

Tally Verifier::finish() {
  while (verified_ != wanted_) {
    if (verify_one().empty()) std::this_thread::yield();
  }
  Tally total;
  for (const Tally& tally : tallies_) total.add(tally);
  return total;
}

std::span<float> Verifier::verify_one() {
  unsigned ticket = claimed_;
  if (ticket == arrived_ || !claimed_.compare_exchange_strong(ticket, ticket + 1)) return {};
  const unsigned first = ticket % slices * slice_size;
  const std::span<float> slice = result_.subspan(first, slice_size);
  tallies_[ticket % slices] = verify_and_poison(slice, first);
  ++verified_;
  return slice;
}

void Verifier::work() {
  using Clock = std::chrono::steady_clock;
  std::array<std::span<float>, slices> cached;
  for (unsigned seen = 0; !dismissed_; wanted_.wait(seen)) {
    seen = wanted_;
    unsigned count = 0;
    // A GPU that is slow or hung is not worth spinning for.
    const auto give_up = Clock::now() + std::chrono::milliseconds(3);
    while (!dismissed_ && claimed_ != seen && count < slices && Clock::now() < give_up) {
      if (const std::span<float> slice = verify_one(); !slice.empty()) {
        cached[count++] = slice;
      } else {
        std::this_thread::yield();
      }
    }
    if (dismissed_) return;
    std::ranges::for_each(std::span(cached).first(count), demote);
  }
}

}  // namespace gpuproof::victory
