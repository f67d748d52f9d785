// The dtype that the products' operands have. `variant::autocast` is the scalar of opkit.kernels.products.
#pragma once

#include <opkit/custom.cuh>

namespace opkit::projections {

using config::Real;
using config::Storage;
using Operand = select_type<variant::autocast == 0, Storage, select_type<variant::autocast == 1, bfloat16, half>>;

OPKIT_INLINE Real value_or(const AnyView<1>& vector, int index, Real absent) {
  return vector ? vector.load(index) : absent;
}

// An `any_view` of a tensor that is known to hold operands.
template <int Rank> struct OperandView : AnyView<Rank> {
  template <class... Index> OPKIT_INLINE const Operand& operator()(Index... index) const {
    return static_cast<const Operand*>(this->data)[detail::offset<Rank>(this->strides, index...)];
  }
};

// Selects, since an index that is not a constant would move an array to memory.
template <class T, class... Others> OPKIT_INLINE T picked(int index, T first, Others... others) {
  if constexpr (sizeof...(Others) == 0) return first;
  else return index == 0 ? first : picked(index - 1, others...);
}

}  // namespace opkit::projections
