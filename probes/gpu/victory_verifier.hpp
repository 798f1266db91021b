#pragma once

#include <atomic>
#include <thread>
#include <vector>

#include "probes/gpu/victory_replay.hpp"

namespace gpuproof::victory {

// Verifies the result on a few cores while it is still arriving: one core reads 4 MiB more slowly
// than the bus delivers it. Slices go to whoever is free, so a thread that is slow to wake delays nothing.
class Verifier {
 public:
  static constexpr unsigned slices = 64;
  static constexpr unsigned slice_size = n / slices;

  Verifier(std::span<float> result, unsigned threads);
  ~Verifier();

  void begin();                        // wakes the threads, early, since that takes as long as the upload
  void arrived(unsigned slice_count);  // so many slices are now in host memory
  Tally finish();                      // after all have arrived

 private:
  std::span<float> verify_one();  // the slice, or nothing if none is waiting
  void work();

  std::span<float> result_;
  std::vector<Tally> tallies_{slices};
  // They count on from run to run, so a thread that is late for one run cannot confuse the next.
  std::atomic<unsigned> wanted_ = 0, arrived_ = 0, claimed_ = 0, verified_ = 0;
  std::atomic<bool> dismissed_ = false;
  std::vector<std::jthread> threads_;
};

}  // namespace gpuproof::victory
