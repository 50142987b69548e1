// The records that Python hands to both kernels. layerwise/_backends/abi.py mirrors them.
#pragma once

namespace layerwise {

using Index = long long;

enum class Family : int {
  kSgd,
  kAdam,
  kRescaleGradient,  // writes the adapted gradient out, for an optimizer that steps itself
  kRescaleUpdate,    // shrinks a step already taken; its "gradient" is the weight from before
};

// A tensor is read in up to three passes. Each needs sums from the ones before it.
enum Pass : int {
  kSurvey,   // gradient norms: all that the global clip and the skip depend on
  kMeasure,  // norms that depend on the clip
  kApply,
  kPassCount,
};

// The vector whose norm goes into the denominator of the trust ratio.
enum class Measure : unsigned char { kNone, kGradient, kJoint, kUpdate };

enum class Decay : unsigned char {
  kCoupled,    // added to the gradient
  kDecoupled,  // added to the step
  kAfterStep,  // shrinks the weight that the step produced
  kCorrected,  // added to the step before Adam's bias correction
};

enum class EpsPlacement : unsigned char { kAfterCorrection, kBeforeCorrection, kInsideRoot };

enum class Dtype : unsigned char { kAbsent, kFloat32, kBfloat16, kFloat16, kInt16 };

// The arrays that belong to one tensor. They all have its elements in the same order.
enum Stream : int { kWeight, kRemainder, kGradient, kFirst, kSecond, kOutput, kStreamCount };

struct Format {
  Dtype dtype[kStreamCount];
};

// The options of one parameter group. Differences and logarithms are taken by the host, in double.
struct Rule {
  const float* lr_pointer;  // overrides `lr`, so that a CUDA graph can follow a schedule
  float lr;
  float weight_decay;
  float momentum;        // or beta1
  float gradient_share;  // 1 - dampening, or 1 - beta1
  float beta2;
  float square_share;  // 1 - beta2
  float log_beta1;     // both logarithms are -inf without bias correction
  float log_beta2;
  float eps;
  float trust_coefficient;
  float trust_eps;
  float trust_low;
  float trust_high;
  Measure measure;
  Decay decay;
  EpsPlacement eps_placement;
  bool clip;
  bool maximize;
  bool nesterov;
  bool lr_in_momentum;
  bool bare_at_zero;  // no decay when the ratio falls back to 1
};

struct Tensor {
  void* data[kStreamCount];  // the gradient moves between steps, so it is passed separately
  float* step;
  Index size;
  int first_chunk;
  int chunk_count;  // an empty tensor has one empty chunk, so that it is no special case
  int group;
  Format format;
};

// Sums of squares rather than norms, so that shards can be added.
struct Sums {
  double weight;
  double gradient;  // unscaled, before the clip
  double result;    // the measured vector, or in kApply the change made
};

struct Step {
  const Tensor* tensors;
  Sums* partials;           // [chunk]
  Sums* sums;               // [pass][tensor]
  float* ratios;            // [tensor]
  double* gradient_total;   // over all tensors, when `guarded`
  const float* loss_scale;  // optional
  const float* found_inf;   // optional: a loss scaler's own verdict
  double max_grad_norm;     // 0 for no clip
  int tensor_count;
  int passes;    // one bit for each pass to run; the sums of earlier ones are already in place
  bool guarded;  // nothing may be written before every gradient is surveyed
  bool skip_nonfinite;
  bool observe;  // keep the sums that only a monitor needs
};

struct RowSums {
  double gradient;  // squared, like `change`
  double change;
  double ratio;
  double rows;  // 1 if a row stepped
};

// One table with a sparse gradient. Of `step`, only the scalars and the flags are used.
struct RowLaunch {
  Step step;
  Rule rule;
  Tensor table;        // `size` is that of a row, and the gradient is `count` rows of values
  const Index* rows;   // sorted; null for a dense gradient
  const Index* order;  // where each of those is among the values
  float* merged;       // room for `count` rows
  RowSums* sums;       // optional: [count]
  Index count;
  Index height;
};

}  // namespace layerwise
