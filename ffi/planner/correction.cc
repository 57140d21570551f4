#include "ffi/planner/correction.h"

#include <algorithm>
#include <cmath>

namespace splitk {
namespace {

constexpr double kBound = 0.4;

// One rectified unit per row: its weight in the sum, its bias, and its weight for each feature.
constexpr float kUnits[][2 + kFeatureCount] = {
#include "ffi/planner/correction.inc"
};

}  // namespace

double Correction(const Features& features) {
  double sum = 0;
  for (const auto& unit : kUnits) {
    float input = unit[1];
    for (int i = 0; i < kFeatureCount; ++i) input += unit[2 + i] * features[i];
    sum += unit[0] * std::max(input, 0.f);
  }
  return std::exp(kBound * std::tanh(sum));
}

}  // namespace splitk
