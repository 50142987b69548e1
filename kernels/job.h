// From a step's records to the work of one pass over one tensor. Shared by both kernels, which
// differ only in how they spread that work over threads.
#pragma once

#include "rules.h"

namespace layerwise {

struct Job {
  char* data[kStreamCount];
  Coefficients coefficients;
  Format format;
  Stage stage;
  float ratio;
  bool needs_all_sums;  // rather than only those that this stage usually exists for
};

LW_INLINE Sums operator+(const Sums& a, const Sums& b) {
  return {a.weight + b.weight, a.gradient + b.gradient, a.result + b.result};
}

LW_INLINE Sums& sums_of(const Step& step, Pass pass, int tensor) {
  return step.sums[static_cast<Index>(pass) * step.tensor_count + tensor];
}

LW_INLINE bool runs(const Step& step, Pass pass) { return step.passes >> pass & 1; }

// The pass whose sums give the trust ratio of an adapted tensor.
LW_INLINE Pass ratio_pass(const Rule& rule) {
  return rule.measure == Measure::kGradient ? kSurvey : kMeasure;
}

LW_INLINE bool keeps_sums(const Step& step, Pass pass) { return pass != kApply || step.observe; }

// This and `clip_factor` need the survey to be complete.
LW_INLINE bool is_skipped(const Step& step) {
  if (step.found_inf && *step.found_inf != 0) return true;
  return step.skip_nonfinite && !isfinite(*step.gradient_total);
}

LW_INLINE float clip_factor(const Step& step) {
  if (step.max_grad_norm == 0) return 1;
  return at_most(step.max_grad_norm / (sqrt(*step.gradient_total) + 1e-6), 1);
}

// SGD counts only steps with momentum, so that 0 says that its buffer has not started.
LW_INLINE void count_step(const Tensor& tensor) {
  if (tensor.format.dtype[kFirst] != Dtype::kAbsent) *tensor.step += 1;
}

LW_INLINE Stage stage_of(const Step& step, const Rule& rule, Pass pass) {
  const bool of_update = rule.measure == Measure::kUpdate;
  if (pass == kApply) return of_update ? Stage::kFinish : Stage::kWholeStep;
  if (pass == kMeasure) return of_update ? Stage::kAdvance : Stage::kNorms;
  return rule.measure == Measure::kGradient || step.observe ? Stage::kNorms : Stage::kGradientNorm;
}

// `sums` is read only when applying an adapted rule.
LW_INLINE Job make_job(Family family, const Step& step, const Tensor& tensor, void* gradient,
                       const Rule& rule, Pass pass, const Sums& sums) {
  const float clip = pass == kSurvey ? 1 : clip_factor(step);
  Ratio ratio = {1, false};
  if (pass == kApply && rule.measure != Measure::kNone) {
    ratio = trust_ratio(family, rule, sums, clip);
  }

  Job job;
  LW_UNROLL
  for (int stream = 0; stream < kStreamCount; ++stream) {
    job.data[stream] = static_cast<char*>(stream == kGradient ? gradient : tensor.data[stream]);
  }
  job.format = tensor.format;
  job.stage = stage_of(step, rule, pass);
  job.ratio = ratio.value;
  job.needs_all_sums = step.observe || (pass == kMeasure && rule.measure == Measure::kJoint);
  job.coefficients = fold(family, rule, ratio, clip, tensor.step ? *tensor.step : 0);
  job.coefficients.unscale = step.loss_scale ? 1 / *step.loss_scale : 1;
  return job;
}

// A step that another optimizer took and that needs no shrinking is not read again.
LW_INLINE bool is_idle(Family family, const Step& step, Pass pass, const Job& job) {
  return family == Family::kRescaleUpdate && job.ratio == 1 && !keeps_sums(step, pass);
}

// The format of nearly every tensor with this weight dtype. Each kernel has a loop in which it is
// a constant, and so free of branches.
LW_INLINE constexpr Format usual_format(Family family, Dtype dtype) {
  Format format = {};
  format.dtype[kWeight] = format.dtype[kGradient] = dtype;
  if (has_moment(family, kFirst)) {
    format.dtype[kFirst] = Dtype::kFloat32;
    if (dtype == Dtype::kBfloat16) format.dtype[kRemainder] = Dtype::kInt16;
    if (dtype == Dtype::kFloat16) format.dtype[kRemainder] = Dtype::kFloat32;
  }
  if (has_moment(family, kSecond)) format.dtype[kSecond] = Dtype::kFloat32;
  if (family == Family::kRescaleGradient) format.dtype[kOutput] = dtype;
  return format;
}

LW_INLINE bool is_usual(Family family, Dtype dtype, Format format) {
  const Format usual = usual_format(family, dtype);
  bool same = true;
  LW_UNROLL
  for (int stream = 0; stream < kStreamCount; ++stream) {
    same &= format.dtype[stream] == usual.dtype[stream];
  }
  return same;
}

// Calls `Walk<family, stage>::run(job, arguments...)` with the job's stage as a constant.
template <template <Family, Stage> class Walk, Family family, class... Arguments>
LW_INLINE Sums walk_stage(const Job& job, Arguments... arguments) {
  switch (job.stage) {
    case Stage::kGradientNorm: return Walk<family, Stage::kGradientNorm>::run(job, arguments...);
    case Stage::kNorms: return Walk<family, Stage::kNorms>::run(job, arguments...);
    case Stage::kAdvance: return Walk<family, Stage::kAdvance>::run(job, arguments...);
    case Stage::kFinish: return Walk<family, Stage::kFinish>::run(job, arguments...);
    default: return Walk<family, Stage::kWholeStep>::run(job, arguments...);
  }
}

}  // namespace layerwise
