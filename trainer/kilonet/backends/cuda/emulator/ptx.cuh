// The emulator's replacement for kernels/ptx.cuh, and for the few CUDA built-ins that the kernels use.
// It leaves out atomics and static shared memory on purpose: a kernel that used them would not compile.

// Including <math.h> for these would take as long as compiling a small kernel.
extern "C" {
float erff(float), expf(float), exp2f(float), fabsf(float), floorf(float), logf(float), log1pf(float), rintf(float);
float sqrtf(float), tanhf(float);
float copysignf(float, float), fmaxf(float, float), fminf(float, float), powf(float, float), fmaf(float, float, float);
long long llrintf(float);
}

#define KERNEL(max_threads) __attribute__((noinline)) static void
#define DEVICE inline __attribute__((always_inline))

#define threadIdx (uint3{emulator::thread_index(), 0, 0})
#define blockIdx emulator::block_index()
#define gridDim emulator::grid_size()
#define __syncthreads() emulator::barrier(__LINE__)

// Copying as one vector keeps the access whole, so that its alignment is checked as a GPU would check it.
#define VECTOR_TYPE(name, scalar, bytes, ...)                                                      \
    struct alignas(bytes) name##_fields { scalar __VA_ARGS__; };                                   \
    struct name : name##_fields {                                                                  \
        typedef scalar Whole __attribute__((vector_size(bytes), may_alias));                       \
        template <typename... Scalars>                                                             \
        DEVICE name(scalar first, Scalars... rest) : name##_fields{first, rest...} {}              \
        DEVICE name(const name& other) { *this = other; }                                          \
        DEVICE void operator=(const name& other) { *(Whole*)this = *(const Whole*)&other; }        \
    };
VECTOR_TYPE(float2, float, 8, x, y)
VECTOR_TYPE(float4, float, 16, x, y, z, w)
VECTOR_TYPE(uint4, unsigned, 16, x, y, z, w)
VECTOR_TYPE(longlong2, long long, 16, x, y)

DEVICE bool isfinite(float a) { return __builtin_isfinite(a); }
DEVICE int min(int a, int b) { return a < b ? a : b; }
DEVICE int max(int a, int b) { return a > b ? a : b; }
DEVICE float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
DEVICE unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
DEVICE float __fadd_rn(float a, float b) { return a + b; }
DEVICE float __fsub_rn(float a, float b) { return a - b; }
DEVICE float __fmul_rn(float a, float b) { return a * b; }
DEVICE double __dmul_rn(double a, double b) { return a * b; }
DEVICE float __fdiv_rn(float a, float b) { return a / b; }
DEVICE float __fdividef(float a, float b) { return a / b; }

template <typename T>
DEVICE T* shared_memory() {
    return static_cast<T*>(emulator::shared_base());
}

DEVICE unsigned round_to_bf16(float value) {
    const unsigned bits = __builtin_bit_cast(unsigned, value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

DEVICE unsigned pack_bf16(float low, float high) { return round_to_bf16(low) | round_to_bf16(high) << 16; }

using emulator::cp_async_commit;
using emulator::cp_async;
using emulator::raise_flag;
using emulator::shuffle_xor;

template <int PENDING>
DEVICE void cp_async_wait() {
    emulator::cp_async_wait(PENDING);
}

template <bool TRANSPOSE>
DEVICE void ldmatrix(unsigned (&fragment)[4], const void* row) {
    emulator::ldmatrix(fragment, row, TRANSPOSE);
}

template <int M, int N>
DEVICE void mma_sync(float (&acc)[M][N][4], const unsigned (&a)[M][4], const unsigned (&b)[N][2]) {
    static_assert(M <= emulator::MAX_FRAGMENTS && N <= emulator::MAX_FRAGMENTS);
    emulator::mma_sync(&acc[0][0][0], &a[0][0], &b[0][0], M, N);
}

DEVICE unsigned shared_address(const void* pointer) {
    return static_cast<const char*>(pointer) - shared_memory<const char>();
}

// What these fences order is not modelled.
DEVICE void fence_shared_for_wgmma() {}
DEVICE void wgmma_fence() {}

using emulator::wgmma_commit;

template <int M, int N>
DEVICE void wgmma_wait(float (&)[M][N][4]) {
    emulator::wgmma_wait();
}

template <bool TRANSPOSE_A, bool TRANSPOSE_B, int N>
DEVICE void wgmma(float (&acc)[N][4], unsigned long long a, unsigned long long b) {
    emulator::wgmma(&acc[0][0], N, a, b, TRANSPOSE_A, TRANSPOSE_B);
}
