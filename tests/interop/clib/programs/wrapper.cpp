// The parts of tilewright.hpp that the example does not reach.
#include <cassert>
#include <iostream>

#include <tilewright.hpp>

namespace tw = tilewright;

template <class Call>
void print_refusal(Call call) {
    try {
        call();
    } catch (const std::invalid_argument &error) {
        std::cout << error.what() << "\n";
    }
}

int main() {
    double values[] = {1, 2, 3, 4, 5, 6}, products[4] = {};
    const tw::Matrix a(values, 2, 3), c(products, 2, 2);
    tw::gemm(a, tw::Matrix(values, 3, 2), c.transposed(), 2);
    assert(products[0] == 44 && products[1] == 98 && products[2] == 56 && products[3] == 128);

    std::int8_t bytes[] = {1, -2, 3, 4};
    const std::uint8_t large[] = {200, 100};
    std::int32_t sums[4] = {};
    const tw::Matrix b(bytes, 2, 2);
    tw::Weights weights(b);
    tw::matmul(b, b.transposed(), {sums, 2, 2});
    assert(sums[0] == 5 && sums[1] == -5);
    tw::matmul(b, weights, {sums, 2, 2});
    assert(sums[0] == -5 && sums[1] == -10);
    tw::matmul(tw::Matrix(large, 1, 2), tw::Weights(weights), {sums, 1, 2});
    assert(sums[0] == 500 && sums[1] == 0);

    print_refusal([&] { tw::gemm(a, a, c); });
    print_refusal([&] { tw::gemm({values, 2, 2, 1}, {values, 2, 2}, c); });
    print_refusal([&] { tw::matmul(b.transposed(), weights, {sums, 2, 2}); });
    print_refusal([&] { tw::set_num_threads(-1); });
}
