// SGD with momentum, which LARS builds on.
#pragma once

#include "rules/rule.h"

namespace layerwise {

struct Sgd : Rule<Sgd> {
  static constexpr const char* kName = "Sgd";
  static constexpr int kMoments = 1;

  static LW_INLINE void fold(const Settings& settings, float steps_taken, Coefficients& c) {
    if (settings.momentum == 0) {
      c.lookahead = 1;
      return;
    }
    const bool started = steps_taken > 0;  // the first gradient enters the momentum whole
    c.momentum = started ? settings.momentum : 0;
    c.gradient_share = started ? settings.gradient_share : 1;
    c.lookahead = settings.nesterov ? 1 : 0;
    c.moment_factor = settings.nesterov ? settings.momentum : 1;
  }

  template <class L>
  static LW_INLINE void advance(const Coefficients& c, typename L::Real gradient, Moments<L>& m) {
    m.first = L::multiply_add(c.momentum, m.first, c.gradient_share * gradient);
  }

  template <class L>
  static LW_INLINE typename L::Real direction(const Coefficients& c, typename L::Real,
                                              typename L::Real gradient, const Moments<L>& m) {
    return L::multiply_add(c.lookahead, gradient, c.moment_factor * m.first);
  }
};

}  // namespace layerwise
