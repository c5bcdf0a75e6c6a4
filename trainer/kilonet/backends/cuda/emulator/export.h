// Describes a kernel to Python: how to call it, and the parameters that a launch must match.
#pragma once
#include <type_traits>
#include <utility>

#include "runtime.h"

namespace emulator {

// A parameter's type as text, for kernels.py. p4 is a pointer to 4-byte values; f4, i4 and u4 are float, int and
// unsigned; and braces enclose a struct's fields.
struct TypeText {
    char letters[1024] = {};
    int length = 0;

    constexpr void add(char letter) { letters[length++] = letter; }

    constexpr void add_number(int number) {
        if (number > 9) add_number(number / 10);
        add('0' + number % 10);
    }
};

template <typename T>
constexpr void spell(TypeText& text);

// C++17 cannot list a struct's fields, but initialising it from these converts one to each field's type, in order.
struct FieldSpeller {
    TypeText& text;

    template <typename Field>
    constexpr operator Field() const {
        spell<Field>(text);
        return {};
    }
};

template <typename T, typename... Spellers>
auto has_room_for(int, Spellers... spellers) -> decltype(T{spellers...}, std::true_type{});

template <typename T, typename... Spellers>
std::false_type has_room_for(long, Spellers...);

template <typename T, typename... Spellers>
constexpr void spell_fields(TypeText& text, Spellers... spellers) {
    if constexpr (decltype(has_room_for<T>(0, spellers..., FieldSpeller{text}))::value) {
        spell_fields<T>(text, spellers..., FieldSpeller{text});
    } else {
        static_cast<void>(T{spellers...});
    }
}

template <typename T>
constexpr void spell(TypeText& text) {
    if constexpr (std::is_class_v<T>) {
        text.add('{');
        spell_fields<T>(text);
        text.add('}');
    } else if constexpr (std::is_enum_v<T>) {
        spell<std::underlying_type_t<T>>(text);
    } else {
        text.add(std::is_pointer_v<T> ? 'p' : std::is_floating_point_v<T> ? 'f' : std::is_signed_v<T> ? 'i' : 'u');
        text.add_number(sizeof(std::remove_pointer_t<T>));
    }
}

template <typename T>
constexpr TypeText TYPE_TEXT = [] {
    TypeText text;
    spell<T>(text);
    return text;
}();

template <auto KERNEL_FUNCTION>
struct Exported;

template <typename... Parameters, void (*KERNEL_FUNCTION)(Parameters...)>
struct Exported<KERNEL_FUNCTION> {
    static constexpr const char* parameters[] = {TYPE_TEXT<Parameters>.letters...};

    // Reading the arguments is not one of the kernel's own accesses.
    template <std::size_t... INDEX>
    __attribute__((no_sanitize("thread"), noinline)) static void unpack(void* const* arguments,
                                                                        std::index_sequence<INDEX...>) {
        KERNEL_FUNCTION(*static_cast<const Parameters*>(arguments[INDEX])...);
    }

    static void call(void* const* arguments) { unpack(arguments, std::index_sequence_for<Parameters...>()); }

    static constexpr Kernel describe_kernel(int max_threads) {
        return {call, max_threads, sizeof...(Parameters), parameters};
    }
};

}  // namespace emulator

#define EXPORT_KERNEL(name, max_threads)                                                      \
    extern "C" __attribute__((visibility("default"))) const emulator::Kernel kernel_##name = \
        emulator::Exported<name>::describe_kernel(max_threads);
