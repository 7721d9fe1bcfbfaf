// Kernels whose answers are known, for the self-test and the bridge.
// Each strides over its elements, so that any launch shape covers them all and none goes past n.
using Index = unsigned long long;

__device__ Index threads_in_block() { return blockDim.x * blockDim.y * blockDim.z; }

__device__ Index first() {
    Index block = (Index(blockIdx.z) * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    Index thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    return block * threads_in_block() + thread;
}

__device__ Index stride() { return Index(gridDim.x) * gridDim.y * gridDim.z * threads_in_block(); }

__device__ const char letter[] = "the little gpu man says you've got mail";

__global__ void mail(char* out, unsigned n) {
    for (Index i = first(); i < n; i += stride()) out[i] = i < sizeof letter ? letter[i] : 0;
}

__global__ void vadd(const float* a, const float* b, float* c, unsigned n) {
    for (Index i = first(); i < n; i += stride()) c[i] = a[i] + b[i];
}

// The planted fault. A check that passes this is no check.
__global__ void vadd_faulty(const float* a, const float* b, float* c, unsigned n) {
    for (Index i = first(); i < n; i += stride()) c[i] = a[i] + b[i] + 1.0f;
}
