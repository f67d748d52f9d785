#include <opkit/elementwise.cuh>

struct Snake {
  template <class T> __device__ static T f(T x, T frequency) {
    const T wave = sin(frequency * x);
    return x + wave * wave / frequency;
  }

  template <class T> __device__ static T df(T x, T frequency) {
    return 1 + 2 * sin(frequency * x) * cos(frequency * x);
  }
};

OPKIT_ELEMENTWISE(Snake, snake_forward, snake_backward)
