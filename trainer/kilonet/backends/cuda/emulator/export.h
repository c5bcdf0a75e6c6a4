// Describes a kernel to Python: how to call it, and the parameters that a launch must match.
#pragma once
#include <type_traits>
#include <utility>

#include "runtime.h"

namespace emulator {

template <typename T>
constexpr Parameter describe() {
    if constexpr (std::is_pointer_v<T>) {
        return {'p', sizeof(std::remove_pointer_t<T>)};
    } else {
        return {std::is_floating_point_v<T> ? 'f' : std::is_integral_v<T> ? 'i' : 's', sizeof(T)};
    }
}

template <auto KERNEL_FUNCTION>
struct Exported;

template <typename... Parameters, void (*KERNEL_FUNCTION)(Parameters...)>
struct Exported<KERNEL_FUNCTION> {
    static constexpr Parameter parameters[] = {describe<Parameters>()...};

    // Reading the arguments is not one of the kernel's own accesses.
    template <std::size_t... INDEX>
    __attribute__((no_sanitize("thread"), noinline)) static void unpack(void* const* arguments, std::index_sequence<INDEX...>) {
        KERNEL_FUNCTION(*static_cast<const Parameters*>(arguments[INDEX])...);
    }

    static void call(void* const* arguments) { unpack(arguments, std::index_sequence_for<Parameters...>()); }

    static constexpr Kernel describe_kernel(int max_threads) { return {call, max_threads, sizeof...(Parameters), parameters}; }
};

}  // namespace emulator

#define EXPORT_KERNEL(name, max_threads)                                                      \
    extern "C" __attribute__((visibility("default"))) const emulator::Kernel kernel_##name = \
        emulator::Exported<name>::describe_kernel(max_threads);
