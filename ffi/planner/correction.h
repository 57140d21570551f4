// What the cost model's formulas miss: how memory channels, L2 partitions and the block scheduler take to a plan. A
// small network, fitted to the same sweeps, scales each estimate by a bounded factor.
#pragma once

#include <array>

namespace splitk {

constexpr int kFeatureCount = 65;
using Features = std::array<float, kFeatureCount>;

// Between exp(-0.4) and exp(0.4), whatever the features.
double Correction(const Features& features);

}  // namespace splitk
