// A tensor argument of a family's kernel, read and written in the compute type.
// The generated prelude defines config::Storage and config::Real.
#pragma once

#include <opkit/dtypes.cuh>
#include <opkit/pack.cuh>

namespace opkit {

// A pointer, or the value of a Python number or 0-d CPU tensor.
union Slot {
  void* data;
  double value;
};

template <int K> struct Slots {
  Slot slot[K];
};

// Storage is void in the variants that learn each operand's dtype at run time.
constexpr bool converts = same_type<config::Storage, void>;
using Stored = select_type<converts, config::Real, config::Storage>;
constexpr int pack_width = converts ? 4 : pack_size<Stored>;

struct Operand {
  using Real = config::Real;
  Slot slot;
  Kind kind;

  // Calls `use` with the pointer as its true type. Every thread takes the same branch.
  template <class Use> OPKIT_INLINE void typed(Use use) const {
    if constexpr (!converts) use(static_cast<Stored*>(slot.data));
    else if (kind == Kind::f32) use(static_cast<float*>(slot.data));
    else if (kind == Kind::bf16) use(static_cast<bfloat16*>(slot.data));
    else if (kind == Kind::f16) use(static_cast<half*>(slot.data));
    else use(static_cast<double*>(slot.data));
  }

  OPKIT_INLINE Real load(int64 offset) const {
    return kind == Kind::immediate ? Real(slot.value) : widen(load_stored(offset));
  }

  // Not yet converted, where that can wait: a thread stalls at the first use of what it loaded.
  OPKIT_INLINE Stored load_stored(int64 offset) const {
    Stored value;
    typed([&](auto* data) { value = convert<Stored>(data[offset]); });
    return value;
  }

  OPKIT_INLINE void store(int64 offset, Real value) const {
    typed([&](auto* data) { store_as(data + offset, value); });
  }

  template <int N = pack_width> OPKIT_INLINE Pack<Stored, N> load_pack(int64 offset) const {
    Pack<Stored, N> pack;
    typed([&](auto* data) { pack = load_as<N>(data + offset); });
    return pack;
  }

  template <int N> OPKIT_INLINE void store_pack(int64 offset, const Real (&values)[N]) const {
    typed([&](auto* data) { store_as(data + offset, values); });
  }

 private:
  template <class T> OPKIT_INLINE static void store_as(T* address, Real value) { *address = narrow<T>(value); }

  template <class T, int N> OPKIT_INLINE static void store_as(T* address, const Real (&values)[N]) {
    Pack<T, N>::of(values).store(address);
  }

  template <int N, class T> OPKIT_INLINE static Pack<Stored, N> load_as(const T* address) {
    return Pack<T, N>::load(address).template as<Stored>();
  }
};

}  // namespace opkit
