// The two rules with which LARC limits an optimizer that takes its own step.
#pragma once

#include "rules/rule.h"

namespace layerwise {

// Writes the adapted gradient to the output, for the optimizer to step on.
struct RescaleGradient : Rule<RescaleGradient> {
  static constexpr const char* kName = "RescaleGradient";
  static constexpr int kMoments = 0;

  static LW_INLINE constexpr bool writes(Stage stage, int stream) {
    return stream == kOutput && applies(stage);
  }

  static LW_INLINE constexpr Format usual_format(Dtype dtype) {
    Format format = {};
    format.dtype[kWeight] = format.dtype[kGradient] = format.dtype[kOutput] = dtype;
    return format;
  }

  // Under `maximize`, the optimizer expects to do the negating itself.
  static LW_INLINE void fold(const Settings& settings, float, Coefficients& c) {
    if (settings.maximize) c.gradient_factor = -c.gradient_factor;
  }

  template <Stage, class L, class Total>
  static LW_INLINE void step(const Coefficients&, Format format, typename L::Real,
                             typename L::Real gradient, const Moments<L>&, Element<L>& element,
                             Total& squares) {
    squares.add(kResultSum, gradient);
    element.stored[kOutput] = encode<L>(format.dtype[kOutput], gradient);
  }
};

// Shrinks a step that has been taken. kFirst holds the weights from before it.
struct RescaleUpdate : Rule<RescaleUpdate> {
  static constexpr const char* kName = "RescaleUpdate";
  static constexpr int kMoments = 0;
  static constexpr bool kMeasureIncludesLr = true;

  static LW_INLINE constexpr bool reads(Stage, int stream) {
    return stream == kWeight || stream == kFirst;
  }

  static LW_INLINE constexpr bool writes(Stage stage, int stream) {
    return stream == kWeight && applies(stage);
  }

  static LW_INLINE constexpr Format usual_format(Dtype dtype) {
    Format format = {};
    format.dtype[kWeight] = format.dtype[kGradient] = format.dtype[kFirst] = dtype;
    return format;
  }

  static LW_INLINE bool is_idle(float ratio) { return ratio == 1; }
  static LW_INLINE void fold(const Settings&, float, Coefficients&) {}

  template <Stage stage, class L, class Total>
  static LW_INLINE void transform(const Coefficients& c, Format format, Element<L>& element,
                                  const Moments<L>&, Total& squares) {
    const Dtype dtype = format.dtype[kWeight];
    const auto before = decode<L>(dtype, element.stored[kFirst]);
    auto after = decode<L>(dtype, element.stored[kWeight]);
    // before + (after - before) is not always `after`, and an unclipped step must stay as it is.
    if (applies(stage) && c.rate != 1) {
      element.stored[kWeight] = encode<L>(dtype, before + c.rate * (after - before));
      after = decode<L>(dtype, element.stored[kWeight]);
    }
    squares.add(kWeightSum, before);
    squares.add(kResultSum, after - before);
  }
};

}  // namespace layerwise
