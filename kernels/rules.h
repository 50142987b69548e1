// The update rules: the trust ratio of a tensor, and what happens to each of its elements.
// Compiled for the CPU and for CUDA. layerwise/_backends/reference.py states the same in torch.
#pragma once

#include "abi.h"
#include "lanes.h"
#include "storage.h"

namespace layerwise {

// ---- Once per tensor ----

// Every option of every rule, folded into the factors of one expression. See `transform`.
struct Coefficients {
  float unscale;
  float signed_clip;
  float coupled_decay;
  float gradient_factor;
  float momentum;
  float gradient_share;
  float beta2;
  float square_share;
  float lookahead;  // SGD: how much of the gradient bypasses the momentum
  float moment_factor;
  float eps_inside;
  float eps_outside;
  float decoupled_decay;
  float rate;
};

struct Ratio {
  float value;
  bool fell_back;  // a norm was zero
};

LW_INLINE float learning_rate(const Rule& rule) {
  return rule.lr_pointer ? *rule.lr_pointer : rule.lr;
}

// Unlike fmin and fmax these keep a NaN in `x`, which must reach the weights to be noticed.
LW_INLINE double at_most(double x, double limit) { return x > limit ? limit : x; }
LW_INLINE double at_least(double x, double limit) { return x < limit ? limit : x; }

LW_INLINE Ratio trust_ratio(Family family, const Rule& rule, const Sums& sums, float clip_factor) {
  const double lr = learning_rate(rule);
  const double weight_norm = sqrt(sums.weight);
  const bool of_gradient = rule.measure == Measure::kGradient;
  const double measured = of_gradient ? clip_factor * sqrt(sums.gradient) : sqrt(sums.result);
  if (weight_norm == 0 || measured == 0) return {1.0f, true};

  const double allowed = rule.trust_coefficient * weight_norm;
  double ratio;
  if (family == Family::kRescaleUpdate) {  // what was measured has the learning rate in it
    ratio = allowed / (measured + lr * rule.trust_eps) * (rule.clip ? 1 : lr);
  } else {
    const double decay = of_gradient ? rule.weight_decay * weight_norm : 0;
    ratio = allowed / (measured + decay + rule.trust_eps);
    if (rule.clip) ratio = lr == 0 ? 1 : ratio / lr;
  }
  if (rule.clip) ratio = at_most(ratio, 1);
  return {static_cast<float>(at_least(at_most(ratio, rule.trust_high), rule.trust_low)), false};
}

LW_INLINE void fold_momentum(const Rule& rule, float steps_taken, Coefficients& c) {
  if (rule.momentum == 0) {
    c.lookahead = 1;
    return;
  }
  const bool started = steps_taken > 0;
  c.momentum = started ? rule.momentum : 0;
  c.gradient_share = started ? rule.gradient_share : 1;
  c.lookahead = rule.nesterov ? 1 : 0;
  c.moment_factor = rule.nesterov ? rule.momentum : 1;
}

LW_INLINE void fold_adam(const Rule& rule, float steps_taken, float decay, Coefficients& c) {
  // expm1 keeps the digits that 1 - beta^t cancels in the first steps.
  const float correction1 = -expm1f((steps_taken + 1) * rule.log_beta1);
  const float root_correction2 = sqrtf(-expm1f((steps_taken + 1) * rule.log_beta2));
  c.momentum = rule.momentum;
  c.gradient_share = rule.gradient_share;
  c.beta2 = rule.beta2;
  c.square_share = rule.square_share;
  c.moment_factor = root_correction2 / correction1;

  if (rule.eps_placement == EpsPlacement::kInsideRoot) c.eps_inside = rule.eps;
  if (rule.eps_placement == EpsPlacement::kBeforeCorrection) c.eps_outside = rule.eps;
  if (rule.eps_placement == EpsPlacement::kAfterCorrection) {
    c.eps_outside = rule.eps * root_correction2;
  }

  if (rule.decay != Decay::kCoupled) c.decoupled_decay = decay;
  if (rule.decay == Decay::kCorrected) c.decoupled_decay *= c.moment_factor;
  if (rule.decay == Decay::kAfterStep) c.moment_factor *= 1 - learning_rate(rule) * decay;
}

LW_INLINE Coefficients fold(Family family, const Rule& rule, Ratio ratio, float clip_factor,
                            float steps_taken) {
  const float decay = ratio.fell_back && rule.bare_at_zero ? 0 : rule.weight_decay;
  const float lr = family == Family::kRescaleUpdate ? 1 : learning_rate(rule);

  // The ratio and the learning rate each act either before the moments or after them.
  float before = 1, after = 1;
  (rule.measure == Measure::kUpdate ? after : before) *= ratio.value;
  (rule.lr_in_momentum ? before : after) *= lr;
  // An optimizer that steps itself under `maximize` expects to do the negating.
  if (family == Family::kRescaleGradient && rule.maximize) before = -before;

  Coefficients c = {};
  c.signed_clip = rule.maximize ? -clip_factor : clip_factor;
  c.coupled_decay = rule.decay == Decay::kCoupled ? decay : 0;
  c.gradient_factor = before;
  c.rate = after;
  if (family == Family::kSgd) fold_momentum(rule, steps_taken, c);
  if (family == Family::kAdam) fold_adam(rule, steps_taken, decay, c);
  return c;
}

// ---- Once per element ----

constexpr float kLargestFloat = 0x1.fffffep127f;

// What a pass does to a tensor. Measuring an update splits a step in two: kAdvance, then kFinish,
// which forms the update again from the new moments because storing it would move more bytes.
enum class Stage { kGradientNorm, kNorms, kAdvance, kFinish, kWholeStep };

LW_INLINE constexpr bool has_moment(Family family, int stream) {
  return family == Family::kAdam || (family == Family::kSgd && stream == kFirst);
}

LW_INLINE constexpr bool reads(Family family, Stage stage, int stream) {
  if (stream == kWeight || stream == kRemainder) return stage != Stage::kGradientNorm;
  if (stream == kGradient) return stage != Stage::kFinish || family != Family::kAdam;
  return stream != kOutput && stage >= Stage::kAdvance && has_moment(family, stream);
}

LW_INLINE constexpr bool writes(Family family, Stage stage, int stream) {
  if (stream == kWeight || stream == kRemainder) {
    return stage >= Stage::kFinish && family != Family::kRescaleGradient;
  }
  if (stream == kOutput) return stage >= Stage::kFinish;
  const bool advances = stage == Stage::kAdvance || stage == Stage::kWholeStep;
  return stream != kGradient && advances && has_moment(family, stream);
}

template <class L>
struct Element {
  typename L::Bits stored[kStreamCount];
};

template <class L>
struct Squares {
  typename L::Real weight, gradient, result;
};

template <class L>
LW_INLINE void add_square(typename L::Real x, typename L::Real& sum) {
  sum = L::multiply_add(x, x, sum);
}

// Advances the moments if this stage does, and returns the step for a rate of 1.
template <Family family, Stage stage, class L>
LW_INLINE typename L::Real direction(const Coefficients& c, typename L::Real weight,
                                     typename L::Real gradient, Element<L>& element) {
  auto first = L::real(element.stored[kFirst]);
  auto second = L::real(element.stored[kSecond]);
  if (writes(family, stage, kFirst)) {
    first = L::multiply_add(c.momentum, first, c.gradient_share * gradient);
    element.stored[kFirst] = L::bits(first);
  }
  if (family == Family::kSgd)
    return L::multiply_add(c.lookahead, gradient, c.moment_factor * first);
  if (writes(family, stage, kSecond)) {
    second = L::multiply_add(c.square_share * gradient, gradient, c.beta2 * second);
    element.stored[kSecond] = L::bits(second);
  }
  const auto root = L::sqrt(second + c.eps_inside) + c.eps_outside;
  // An infinite weight, as in a mask, must stay as it is and not meet its own decay.
  const auto finite = L::clamp(weight, kLargestFloat);
  return L::multiply_add(c.decoupled_decay, finite, c.moment_factor * first / root);
}

template <Stage stage, class L>
LW_INLINE void rescale_update(const Coefficients& c, Format format, Element<L>& element,
                              Squares<L>& squares) {
  const auto before = decode<L>(format.dtype[kGradient], element.stored[kGradient]);
  auto after = decode<L>(format.dtype[kWeight], element.stored[kWeight]);
  // before + (after - before) is not always `after`, and an unclipped step must stay as it is.
  if (writes(Family::kRescaleUpdate, stage, kWeight) && c.rate != 1) {
    element.stored[kWeight] = encode<L>(format.dtype[kWeight], before + c.rate * (after - before));
    after = decode<L>(format.dtype[kWeight], element.stored[kWeight]);
  }
  add_square<L>(before, squares.weight);
  add_square<L>(after - before, squares.result);
}

// Takes one element (or one vector of them) through a stage. The caller loads the streams that
// the stage `reads`, leaves the others zero, and stores those that it `writes`.
template <Family family, Stage stage, class L>
LW_INLINE void transform(const Coefficients& c, Format format, Element<L>& element,
                         Squares<L>& squares) {
  if (family == Family::kRescaleUpdate) return rescale_update<stage>(c, format, element, squares);

  auto& stored = element.stored;
  const auto unscaled = c.unscale * decode<L>(format.dtype[kGradient], stored[kGradient]);
  if (stage != Stage::kFinish) add_square<L>(unscaled, squares.gradient);
  if (stage == Stage::kGradientNorm) return;

  const auto weight = join_weight<L>(format, stored[kWeight], stored[kRemainder]);
  if (stage != Stage::kFinish) add_square<L>(weight, squares.weight);
  // The two terms may nearly cancel, so the ratio multiplies their sum and not each of them.
  auto decayed = c.signed_clip * unscaled;
  if (c.coupled_decay != 0) decayed = L::multiply_add(c.coupled_decay, weight, decayed);
  if (stage == Stage::kNorms) {
    add_square<L>(decayed, squares.result);
    return;
  }
  const auto gradient = c.gradient_factor * decayed;
  if (family == Family::kRescaleGradient) {
    add_square<L>(gradient, squares.result);
    stored[kOutput] = encode<L>(format.dtype[kOutput], gradient);
    return;
  }

  const auto update = direction<family, stage>(c, weight, gradient, element);
  if (stage == Stage::kAdvance) {
    add_square<L>(update, squares.result);
    return;
  }
  const auto stepped = L::multiply_add(-c.rate, update, weight);
  add_square<L>(stepped - weight, squares.result);
  split_weight<L>(format, stepped, stored[kWeight], stored[kRemainder]);
  stored[kOutput] = encode<L>(format.dtype[kOutput], stepped);
}

}  // namespace layerwise
