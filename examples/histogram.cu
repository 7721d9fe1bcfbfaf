// libcu++: a histogram of bytes.
#include <cuda/atomic>
#include <cuda/std/cstdint>

extern "C" __global__ void histogram(const cuda::std::uint8_t* in, unsigned* bins, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    cuda::atomic_ref<unsigned, cuda::thread_scope_device> bin(bins[in[i]]);
    bin.fetch_add(1, cuda::std::memory_order_relaxed);
}
