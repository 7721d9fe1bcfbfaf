// The least that nvcc's generated code needs of the runtime's headers.
#include <builtin_types.h>
int __cudaGetKernel(...);
int __cudaLaunchKernel_helper(...);
extern "C" [[noreturn]] void exit(int);
