// N neighbouring values moved as one access. A warp needs 16 bytes a thread to reach the memory's speed.
#pragma once

#include <opkit/discrete.cuh>
#include <opkit/numerics.cuh>

namespace opkit {

template <class T> constexpr int pack_size = 16 / sizeof(T);

// Starts to bring the line at `address` into L2.
OPKIT_INLINE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Values stay as stored until they are read: 16-bit ones take half the registers, and nothing waits for a load early.
template <class T, int N = pack_size<T>> struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack {
  static constexpr bool paired = sizeof(T) == 2 && N % 2 == 0 && !same_type<T, Whole<short>>;
  select_type<paired, unsigned, T> words[paired ? N / 2 : N];

  // `address` must be a multiple of the pack's size, or of 16 if that is less.
  OPKIT_INLINE static Pack load(const T* address) { return *reinterpret_cast<const Pack*>(address); }
  OPKIT_INLINE void store(T* address) const { *reinterpret_cast<Pack*>(address) = *this; }

  // The same for global memory. Where an address takes much arithmetic, the compiler can split `store` into words.
  OPKIT_INLINE void store_global(T* address) const {
    const unsigned* const raw = reinterpret_cast<const unsigned*>(words);
    if constexpr (sizeof(Pack) == 8) {
      asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(address), "r"(raw[0]), "r"(raw[1]) : "memory");
      return;
    } else if constexpr (sizeof(Pack) % 16 == 0) {
#pragma unroll
      for (int i = 0; i < sizeof(Pack) / 4; i += 4)
        asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(reinterpret_cast<unsigned*>(address) + i),
                     "r"(raw[i]), "r"(raw[i + 1]), "r"(raw[i + 2]), "r"(raw[i + 3])
                     : "memory");
      return;
    }
    store(address);
  }

  // For what is read once: it stays out of L1, which then keeps the weights.
  OPKIT_INLINE static Pack load_once(const T* address) {
    if constexpr (sizeof(Pack) == 16) {
      uint4 raw;
      asm("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
          : "=r"(raw.x), "=r"(raw.y), "=r"(raw.z), "=r"(raw.w)
          : "l"(address)
          : "memory");
      return reinterpret_cast<const Pack&>(raw);
    }
    return load(address);
  }

  // For a last read, and a write that this kernel will not read: the caches drop these lines before any others.
  OPKIT_INLINE static Pack load_last(const T* address) {
    if constexpr (sizeof(Pack) == 16) {
      const uint4 raw = __ldcs(reinterpret_cast<const uint4*>(address));
      return reinterpret_cast<const Pack&>(raw);
    }
    return load(address);
  }

  OPKIT_INLINE void store_streaming(T* address) const {
    if constexpr (sizeof(Pack) == 16) __stcs(reinterpret_cast<uint4*>(address), reinterpret_cast<const uint4&>(*this));
    else store(address);
  }

  // The N values that start `shift` into `first`, where `second` follows it. Selects do this, since an index that
  // is not a constant would move the registers to memory.
  OPKIT_INLINE static Pack straddling(const Pack& first, const Pack& second, int shift) {
    constexpr int count = paired ? N / 2 : N;
    select_type<paired, unsigned, T> both[2 * count];
#pragma unroll
    for (int i = 0; i < count; ++i) both[i] = first.words[i], both[count + i] = second.words[i];
#pragma unroll
    for (int step = count / 2; step > 0; step /= 2) {
#pragma unroll
      for (int i = 0; i < count + step; ++i) both[i] = shift & (paired ? 2 * step : step) ? both[i + step] : both[i];
    }
    Pack pack;
#pragma unroll
    for (int i = 0; i < count; ++i) {
      if constexpr (paired) pack.words[i] = __byte_perm(both[i], both[i + 1], shift & 1 ? 0x5432 : 0x3210);
      else pack.words[i] = both[i];
    }
    return pack;
  }

  template <class R> OPKIT_INLINE static Pack of(const R* values) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < (paired ? N / 2 : N); ++i) {
      if constexpr (paired) pack.words[i] = narrow_pair<T>(values[2 * i], values[2 * i + 1]);
      else pack.words[i] = narrow<T>(values[i]);
    }
    return pack;
  }

  OPKIT_INLINE static Pack of_stored(const T* values) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < (paired ? N / 2 : N); ++i) {
      if constexpr (paired) pack.words[i] = values[2 * i].bits | unsigned(values[2 * i + 1].bits) << 16;
      else pack.words[i] = values[i];
    }
    return pack;
  }

  template <class R> OPKIT_INLINE static Pack filled(R value) {
    R values[N];
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = value;
    return of(values);
  }

  template <class U> OPKIT_INLINE Pack<U, N> as() const {
    if constexpr (same_type<T, U>) {
      return *this;
    } else {
      decltype((*this)[0]) values[N];
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = (*this)[i];
      return Pack<U, N>::of(values);
    }
  }

  OPKIT_INLINE auto operator[](int i) const {
    if constexpr (paired) return widen_pair<T>(words[i / 2], i % 2);
    else return widen(words[i]);
  }
};

}  // namespace opkit
