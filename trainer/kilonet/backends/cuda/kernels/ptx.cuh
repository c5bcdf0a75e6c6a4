// Thin wrappers around all inline PTX and GPU-only intrinsics.
//
// The emulator replaces this file with its own ptx.cuh, so it cannot check these wrappers. Keep them thin.

#define KERNEL(max_threads) extern "C" __global__ void __launch_bounds__(max_threads, RESIDENT_BLOCKS)
#define DEVICE __device__ __forceinline__

// All shared memory is dynamic: the launch gives its size.
template <typename T>
DEVICE T* shared_memory() {
    extern __shared__ __align__(1024) unsigned char shared_bytes[];
    return reinterpret_cast<T*>(shared_bytes);
}

DEVICE unsigned shared_address(const void* pointer) {
    return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

DEVICE float shuffle_xor(float value, int lane_mask) {
    return __shfl_xor_sync(0xffffffffu, value, lane_mask);
}

// Any number of threads may do this at once: they store the same value, and volatile stores do not race.
DEVICE void raise_flag(long long* flag) { *static_cast<volatile long long*>(flag) = 1; }

// Rounds both to the nearest bf16, ties to even.
DEVICE unsigned pack_bf16(float low, float high) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// Starts copying 16 bytes from global to shared memory, or zeros if `inside` is false.
DEVICE void cp_async(void* shared, const void* global, bool inside) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(shared_address(shared)), "l"(__cvta_generic_to_global(global)), "r"(inside ? 16 : 0)
                 : "memory");
}

DEVICE void cp_async_commit() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most PENDING of this thread's committed groups are still in flight.
template <int PENDING>
DEVICE void cp_async_wait() {
    asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
}

// Loads four 8x8 matrices of 16-bit values. Lanes 8m to 8m + 7 give the rows of matrix m. Register m of lane l gets
// row l / 4, columns 2 (l % 4) and the next, of that matrix or of its transpose.
template <bool TRANSPOSE>
DEVICE void ldmatrix(unsigned (&fragment)[4], const void* row) {
    if constexpr (TRANSPOSE) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
                     : "r"(shared_address(row))
                     : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
                     : "r"(shared_address(row))
                     : "memory");
    }
}

// acc[m][n] += a[m] b[n] over a warp: a[m] is a 16x16 bf16 fragment, b[n] is 16x8, and the accumulators are float32.
template <int M, int N>
DEVICE void mma_sync(float (&acc)[M][N][4], const unsigned (&a)[M][4], const unsigned (&b)[N][2]) {
#pragma unroll
    for (int m = 0; m < M; ++m) {
#pragma unroll
        for (int n = 0; n < N; ++n) {
            asm volatile(
                "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                : "+f"(acc[m][n][0]), "+f"(acc[m][n][1]), "+f"(acc[m][n][2]), "+f"(acc[m][n][3])
                : "r"(a[m][0]), "r"(a[m][1]), "r"(a[m][2]), "r"(a[m][3]), "r"(b[n][0]), "r"(b[n][1]));
        }
    }
}

// The rest is Hopper's, and needs sm_90a.

// Lets wgmma see what this thread has written to shared memory, once a barrier follows.
DEVICE void fence_shared_for_wgmma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all committed wgmmas. The compiler must not move a use of their accumulators above it.
template <int M, int N>
DEVICE void wgmma_wait(float (&acc)[M][N][4]) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
    for (int i = 0; i < 4 * M * N; ++i) asm volatile("" : "+f"(acc[i / 4 / N][i / 4 % N][i % 4]));
}

#define FRAGMENT(n) "+f"(acc[n][0]), "+f"(acc[n][1]), "+f"(acc[n][2]), "+f"(acc[n][3])
#define FOUR_FRAGMENTS(n) FRAGMENT(n), FRAGMENT(n + 1), FRAGMENT(n + 2), FRAGMENT(n + 3)

// Starts acc += a b over a warpgroup, where the descriptors a and b give 64 x 16 and 16 x 8N values in shared memory.
// Warp w gets rows 16 w on, in mma_sync's layout. A TRANSPOSE says that K runs down that operand's rows.
template <bool TRANSPOSE_A, bool TRANSPOSE_B, int N>
DEVICE void wgmma(float (&acc)[N][4], unsigned long long a, unsigned long long b) {
    static_assert(N == 8 || N == 16);
    if constexpr (N == 8) {
        asm volatile(
            "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 "
            "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
            "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
            "%32, %33, 1, 1, 1, %34, %35;"
            : FOUR_FRAGMENTS(0), FOUR_FRAGMENTS(4)
            : "l"(a), "l"(b), "n"(int{TRANSPOSE_A}), "n"(int{TRANSPOSE_B})
            : "memory");
    } else {
        asm volatile(
            "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 "
            "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
            "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
            "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
            "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, "
            "%64, %65, 1, 1, 1, %66, %67;"
            : FOUR_FRAGMENTS(0), FOUR_FRAGMENTS(4), FOUR_FRAGMENTS(8), FOUR_FRAGMENTS(12)
            : "l"(a), "l"(b), "n"(int{TRANSPOSE_A}), "n"(int{TRANSPOSE_B})
            : "memory");
    }
}
