// A tensor argument of a family's kernel, read and written in the compute type.
// The generated prelude defines config::Storage, config::Real, config::discrete and config::is_random.
#pragma once

#include <opkit/pack.cuh>
#include <opkit/random.cuh>
#include <opkit/roles.cuh>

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
  Role role = Role::tensor;

  // Its values do not lie in memory, one for each place: `work_out` gives them.
  OPKIT_INLINE bool is_worked_out() const { return role >= Role::number; }

  // Calls `use` with the pointer as its true type, if it points to values. Every thread takes the same branch.
  template <class Use> OPKIT_INLINE void typed(Use use) const {
    if (is_worked_out()) return;
    if (role == Role::discrete) return config::discrete(kind, slot.data, use);
    if constexpr (converts) as_any_float(use);
    else use(static_cast<Stored*>(slot.data));
  }

  OPKIT_INLINE Real load(int64 offset) const {
    if (kind == Kind::immediate) return Real(slot.value);
    if (role == Role::tensor) return widen(load_stored(offset));
    Real value[1];
    const auto read = [&](auto* data) { value[0] = widen(data[offset]); };
    if (is_worked_out()) work_out(offset, 0, value);
    else if (role == Role::any_float) as_any_float(read);
    else typed(read);
    return value[0];
  }

  // The values at first, first + step, and so on.
  template <int N> OPKIT_INLINE void work_out(int64 first, int64 step, Real (&values)[N]) const {
    if (role == Role::number || kind == Kind::immediate) {
      const Real value = kind == Kind::immediate ? Real(slot.value)
                         : kind == Kind::f32     ? Real(*static_cast<float*>(slot.data))
                                                 : Real(*static_cast<double*>(slot.data));
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = value;
    } else if constexpr (config::is_random) {
      const int64 key = *static_cast<int64*>(slot.data);
      const auto four = [&](int64 index) {
        return role == Role::uniform ? four_uniform<Real>(key, index >> 2) : four_normal<Real>(key, index >> 2);
      };
      if (N % 4 == 0 && step == 1 && first % 4 == 0) {
#pragma unroll
        for (int i = 0; i < N; i += 4) {
          const Four<Real> group = four(first + i);
#pragma unroll
          for (int j = 0; j < (N < 4 ? N : 4); ++j) values[i + j] = group.of[j];
        }
      } else {
        Real value;
#pragma unroll 1
        for (int i = 0; i < N; ++i, first += step) {
          if (i == 0 || step != 0) value = four(first)[first & 3];
#pragma unroll
          for (int j = 0; j < N; ++j) values[j] = i == j ? value : values[j];
        }
      }
    }
  }

  // Not yet converted, where that can wait: a thread stalls at the first use of what it loaded.
  OPKIT_INLINE Stored load_stored(int64 offset) const {
    Stored value;
    typed([&](auto* data) { value = convert<Stored>(data[offset]); });
    return value;
  }

  OPKIT_INLINE void store(int64 offset, Real value) const {
    const auto write = [&](auto* data) { store_as(data + offset, value); };
    if (role == Role::any_float) as_any_float(write);
    else typed(write);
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
  template <class Use> OPKIT_INLINE void as_any_float(Use use) const {
    if (kind == Kind::f32) use(static_cast<float*>(slot.data));
    else if (kind == Kind::bf16) use(static_cast<bfloat16*>(slot.data));
    else if (kind == Kind::f16) use(static_cast<half*>(slot.data));
    else use(static_cast<double*>(slot.data));
  }

  template <class T> OPKIT_INLINE static void store_as(T* address, Real value) { *address = narrow<T>(value); }

  template <class T, int N> OPKIT_INLINE static void store_as(T* address, const Real (&values)[N]) {
    Pack<T, N>::of(values).store(address);
  }

  template <int N, class T> OPKIT_INLINE static Pack<Stored, N> load_as(const T* address) {
    return Pack<T, N>::load(address).template as<Stored>();
  }
};

}  // namespace opkit
