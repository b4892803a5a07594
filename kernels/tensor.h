// A view of a row-major matrix in device memory. It owns nothing and computes nothing: it carries a
// pointer's type and shape to the kernels, so that calls need no lists of sizes.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

using i64 = std::int64_t;
using u64 = std::uint64_t;

// Parameters are laid out, divided among ranks and summed in chunks of this many elements. A chunk is never split
// between ranks, so whatever is computed within one is the same on any number of them.
constexpr i64 chunk_size = 256;

constexpr i64 ceil_div(i64 value, i64 divisor) { return (value + divisor - 1) / divisor; }
constexpr i64 round_up(i64 value, i64 multiple) { return ceil_div(value, multiple) * multiple; }

// The largest divisor of `count` that is at most `most`, or 1.
constexpr i64 largest_divisor(i64 count, i64 most) {
  i64 divisor = std::clamp<i64>(most, 1, count);
  while (count % divisor != 0) --divisor;
  return divisor;
}

// The upper half of a float: the same range, with 8 significant bits. It is only for storage; numerics.h converts it.
struct bf16 {
  std::uint16_t bits;
};

enum class Type { f32, bf16, int32, int64, byte };

constexpr i64 size_of(Type type) {
  switch (type) {
    case Type::byte: return 1;
    case Type::bf16: return 2;
    case Type::int64: return 8;
    default: return 4;
  }
}

struct Tensor {
  void* data = nullptr;  // Null stands for an optional argument that is left out.
  Type type = Type::f32;
  i64 rows = 0;
  i64 cols = 0;

  explicit operator bool() const { return data != nullptr; }
  i64 size() const { return rows * cols; }
  i64 bytes() const { return size() * size_of(type); }

  // Pointers to the first element and to the start of a row. The caller names the type, usually from with_type().
  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }

  template <class T>
  T* row(i64 index) const {
    return as<T>() + index * cols;
  }

  // Views of the same memory: any shape from element `first` on, a flat run of elements, and some whole rows.
  Tensor view(i64 first, i64 new_rows, i64 new_cols) const {
    return {as<std::byte>() + first * size_of(type), type, new_rows, new_cols};
  }
  Tensor slice(i64 first, i64 count) const { return view(first, 1, count); }
  Tensor row_range(i64 first, i64 count) const { return view(first * cols, count, cols); }
};

// Some neighbouring columns of a matrix. A Tensor cannot stand for those, because its rows lie end to end.
struct Columns {
  Columns(const Tensor& all) : Columns(all, 0, all.cols) {}
  Columns(const Tensor& all, i64 first, i64 count)
      : top(all.slice(first, count)), rows(all.rows), cols(count), stride(all.cols) {}

  Tensor top;  // Their part of the first row.
  i64 rows, cols;
  i64 stride;  // From one row to the next, in elements.
};

// Turns a tensor's type, known at run time, into a template argument. It calls body(float{}) or body(bf16{}), so in
//   with_type(x, [&]<class T>(T) { ... });
// the body is compiled twice, and the one that runs has T as the type of x's elements.
template <class Body>
void with_type(const Tensor& tensor, const Body& body) {
  if (tensor.type == Type::bf16) {
    body(bf16{});
  } else {
    body(float{});
  }
}
