// The tables of shape rules, one for each family of operators.
#pragma once

#include "rules/query.h"

namespace polytrace::rules {

struct Rule {
  Shapes (*shapes)(const Query&);
  std::string_view operators;  // Each `name.overload`, by default in `aten`, separated by spaces.
};

using Rules = std::vector<Rule>;

Rules attention_rules();
Rules convolution_rules();
Rules factory_rules();
Rules indexing_rules();
Rules joining_rules();
Rules matrix_product_rules();
Rules normalization_rules();
Rules padding_rules();
Rules pointwise_rules();
Rules pooling_rules();
Rules reduction_rules();
Rules resampling_rules();
Rules slicing_rules();
Rules view_rules();

}  // namespace polytrace::rules
