// Rotary position embedding: turns each pair of a row by an angle that grows with the position.
// tests/verify/test_harness.py verifies it in four dtypes.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

template <class T> struct Wide { using type = float; };
template <> struct Wide<double> { using type = double; };

// One block for each position, and one thread for each pair.
template <class T> __global__ void rotary(const T* x, T* y, int width) {
    using W = typename Wide<T>::type;
    int pair = threadIdx.x, at = blockIdx.x * width + 2 * pair;
    if (2 * pair + 1 >= width) return;
    double angle = blockIdx.x * pow(10000.0, -2.0 * pair / width);  // a float loses late positions
    W c = cos(angle), s = sin(angle), even = x[at], odd = x[at + 1];
    y[at] = T(even * c - odd * s);
    y[at + 1] = T(even * s + odd * c);
}

template __global__ void rotary(const float*, float*, int);
template __global__ void rotary(const double*, double*, int);
template __global__ void rotary(const __half*, __half*, int);
template __global__ void rotary(const __nv_bfloat16*, __nv_bfloat16*, int);
