// Every rule that the kernels are built for.
#pragma once

#include "rules/adam.h"
#include "rules/rescale.h"
#include "rules/sgd.h"

namespace layerwise {

template <class... Listed>
struct RuleList {};

using Rules = RuleList<Sgd, Adam, RescaleGradient, RescaleUpdate>;

}  // namespace layerwise
