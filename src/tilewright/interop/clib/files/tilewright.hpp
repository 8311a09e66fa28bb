// Tilewright's matrix products, for C++17. Shapes are checked, and failures throw.
#ifndef TILEWRIGHT_HPP
#define TILEWRIGHT_HPP

#include <algorithm>
#include <cstdint>
#include <limits>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "tilewright.h"

namespace tilewright {

// A view of a matrix that the caller owns. Its rows start `stride` elements apart.
template <class T>
struct Matrix {
    T *data;
    std::int64_t rows, columns, stride;
    tilewright_order order = TILEWRIGHT_ROW_MAJOR;  // or else its columns do

    Matrix(T *start, std::int64_t height, std::int64_t width)
        : Matrix(start, height, width, width) {}
    Matrix(T *start, std::int64_t height, std::int64_t width, std::int64_t step)
        : data(start), rows(height), columns(width), stride(step) {}
    template <class U, class = std::enable_if_t<std::is_same_v<T, const U>>>
    Matrix(Matrix<U> other)
        : data(other.data), rows(other.rows), columns(other.columns), stride(other.stride),
          order(other.order) {}

    bool is_row_major() const { return order == TILEWRIGHT_ROW_MAJOR; }

    // The same memory, without a copy.
    Matrix transposed() const {
        Matrix result(data, columns, rows, stride);
        result.order = is_row_major() ? TILEWRIGHT_COL_MAJOR : TILEWRIGHT_ROW_MAJOR;
        return result;
    }
};

namespace detail {

// Keeps a parameter out of template deduction, so that it converts.
template <class T>
using Given = std::common_type_t<T>;

inline void require(bool condition, const char *message) {
    if (!condition) throw std::invalid_argument(std::string("tilewright: ") + message);
}

inline void check(tilewright_status status) {
    if (status == TILEWRIGHT_NO_MEMORY) throw std::bad_alloc();
    require(status == TILEWRIGHT_OK, tilewright_status_string(status));
}

template <class A, class B, class C>
void check_shapes(const A &a, const B &b, const C &c) {
    if (a.columns == b.rows && c.rows == a.rows && c.columns == b.columns) return;
    auto shape = [](const auto &x) {
        return "(" + std::to_string(x.rows) + ", " + std::to_string(x.columns) + ")";
    };
    throw std::invalid_argument("tilewright: shapes differ: a is " + shape(a) + ", b is " +
                                shape(b) + ", c is " + shape(c));
}

template <class A, class B, class C>
void check_row_major(const A &a, const B &b, const C &c) {
    check_shapes(a, b, c);
    require(a.is_row_major() && c.is_row_major(), "only b may be transposed");
}

// BLAS would end the program for what this throws.
template <class T>
int leading_dimension(Matrix<T> x) {
    if (x.rows < 0 || x.columns < 0) check(TILEWRIGHT_BAD_SIZE);
    if (x.stride < (x.is_row_major() ? x.columns : x.rows)) check(TILEWRIGHT_BAD_STRIDE);
    if (!x.data && x.rows && x.columns) check(TILEWRIGHT_NULL_POINTER);
    require(std::max({x.rows, x.columns, x.stride}) <= std::numeric_limits<int>::max(),
            "BLAS takes sizes that fit an int");
    return std::max(static_cast<int>(x.stride), 1);
}

}  // namespace detail

// A snapshot of b, laid out for many products. Copies share it.
class Weights {
public:
    explicit Weights(Matrix<const float> b, tilewright_precision precision = TILEWRIGHT_LOSSLESS)
        : shape_{b.rows, b.columns} {
        tilewright_weights *packed;
        detail::check(
            tilewright_pack_f32(b.rows, b.columns, b.data, b.stride, b.order, precision, &packed));
        handle_.reset(packed, tilewright_free);
    }

    explicit Weights(Matrix<const std::int8_t> b) : shape_{b.rows, b.columns} {
        tilewright_weights *packed;
        detail::check(tilewright_pack_s8(b.rows, b.columns, b.data, b.stride, b.order, &packed));
        handle_.reset(packed, tilewright_free);
    }

    struct Shape {
        std::int64_t rows, columns;
    };
    Shape shape() const { return shape_; }
    const tilewright_weights *handle() const { return handle_.get(); }

private:
    Shape shape_;
    std::shared_ptr<tilewright_weights> handle_;
};

#ifndef TILEWRIGHT_NO_BLAS
// c = alpha * a * b + beta * c, in float or double. Any of them may be transposed.
template <class T>
void gemm(detail::Given<Matrix<const T>> a, detail::Given<Matrix<const T>> b, Matrix<T> c,
          detail::Given<T> alpha = 1, detail::Given<T> beta = 0) {
    detail::check_shapes(a, b, c);
    const int lda = detail::leading_dimension(a), ldb = detail::leading_dimension(b),
              ldc = detail::leading_dimension(c);
    auto op = [&](auto x) { return x.order == c.order ? CblasNoTrans : CblasTrans; };
    auto call = [&](auto routine) {
        routine(c.is_row_major() ? CblasRowMajor : CblasColMajor, op(a), op(b),
                static_cast<int>(c.rows), static_cast<int>(c.columns), static_cast<int>(a.columns),
                alpha, a.data, lda, b.data, ldb, beta, c.data, ldc);
    };
    if constexpr (std::is_same_v<T, float>) {
        call(cblas_sgemm);
    } else {
        call(cblas_dgemm);
    }
}
#endif

// c = a * b + bias. The bias has a value for each column, or is null.
inline void matmul(Matrix<const float> a, const Weights &b, Matrix<float> c,
                   const float *bias = nullptr) {
    detail::check_row_major(a, b.shape(), c);
    detail::check(tilewright_matmul_packed_f32(a.rows, a.data, a.stride, b.handle(), bias, c.data,
                                               c.stride));
}

// c = a * b exactly, for an a of int8_t or uint8_t.
template <class A>
void matmul(Matrix<A> a, Matrix<const std::int8_t> b, Matrix<std::int32_t> c) {
    detail::check_row_major(a, b, c);
    auto call = [&](auto routine) {
        detail::check(routine(c.rows, c.columns, a.columns, a.data, a.stride, b.data, b.stride,
                              b.order, c.data, c.stride));
    };
    if constexpr (std::is_signed_v<A>) {
        call(tilewright_matmul_s8s8);
    } else {
        call(tilewright_matmul_u8s8);
    }
}

template <class A>
void matmul(Matrix<A> a, const Weights &b, Matrix<std::int32_t> c) {
    detail::check_row_major(a, b.shape(), c);
    auto call = [&](auto routine) {
        detail::check(routine(a.rows, a.data, a.stride, b.handle(), c.data, c.stride));
    };
    if constexpr (std::is_signed_v<A>) {
        call(tilewright_matmul_packed_s8s8);
    } else {
        call(tilewright_matmul_packed_u8s8);
    }
}

inline std::string isa() { return tilewright_isa(); }
inline int num_threads() { return tilewright_get_num_threads(); }
inline void set_num_threads(int count) { detail::check(tilewright_set_num_threads(count)); }

}  // namespace tilewright

#endif
