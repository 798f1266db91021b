#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "probes/gpu/victory_memory.hpp"
#include "probes/gpu/victory_verifier.hpp"

namespace gpuproof::victory {
namespace {

// Straight from the definition, sharing nothing with the tables that the replay uses.
std::vector<float> right_result() {
  std::vector<float> y(n);
  for (unsigned i = 0; i < n; ++i) y[i] = static_cast<float>(3.25 * (i % 1000) * 0.5 + (i % 997) * 0.25);
  return y;
}

TEST(Victory, RightResultHasTheKnownSumAndCannotPassTwice) {
  std::vector<float> y = right_result();
  const Tally first = verify_and_poison(y, 0);
  EXPECT_EQ(first.bad, 0);
  EXPECT_EQ(first.csum, 981440890.5);
  EXPECT_EQ(verify_and_poison(y, 0).bad, n);
}

TEST(Victory, SumIsOfWhatCameBack) {
  std::vector<float> y = right_result();
  y[0] = 0x1p-11F;
  const Tally tally = verify_and_poison(y, 0);
  EXPECT_EQ(tally.bad, 0);
  EXPECT_EQ(tally.csum, 981440890.5 + 0x1p-11);
}

TEST(Victory, EveryElementIsHeldToTheTolerance) {
  for (const double share : {-1.05, -0.95, 0.95, 1.05}) {
    std::vector<float> y = right_result();
    for (float& value : y) value = static_cast<float>(value + share * (1e-3 + 1e-5 * value));
    EXPECT_EQ(verify_and_poison(y, 0).bad, std::abs(share) > 1 ? n : 0) << share;
  }
}

// A stream overwrites its own share with NaN while the other may still be at work.
TEST(Victory, PartsCoverTheVectorsAndEachStreamsShareOnce) {
  unsigned next = 0;
  auto places = stream_bounds;
  for (const Part& part : parts) {
    EXPECT_EQ(part.first, std::exchange(next, next + part.size));
    EXPECT_EQ(part.place, std::exchange(places[part.stream], places[part.stream] + 2 * part.size));
    EXPECT_EQ(part.size % Verifier::slice_size, 0);
  }
  EXPECT_EQ(next, n);
  for (unsigned stream = 0; stream < streams; ++stream) EXPECT_EQ(places[stream], stream_bounds[stream + 1]);
}

TEST(Victory, VerifierFindsOneWrongElementAnywhereRunAfterRun) {
  const std::vector<float> right = right_result();
  std::vector<float> y(n);
  Verifier verifier(y, 3);
  std::mt19937 random(1);
  const float wrong[] = {NAN, INFINITY, -INFINITY, -1};
  for (unsigned run = 0; run < 100; ++run) {
    const unsigned at = run < 2 ? run * (n - 1) : random() % n;
    verifier.begin();
    std::ranges::copy(right, y.begin());
    y[at] = wrong[run % 4];
    verifier.arrived(Verifier::slices / 2);
    verifier.arrived(Verifier::slices);
    const Tally tally = verifier.finish();
    ASSERT_EQ(tally.bad, 1);
    ASSERT_EQ(tally.first_bad, at);
  }
}

}  // namespace
}  // namespace gpuproof::victory
