// One linear layer, y = x * w.T + bias, computed in several ways. See docs/c-library.md.
#include <cmath>
#include <cstdint>
#include <iostream>
#include <random>
#include <vector>

#include <tilewright.hpp>

namespace tw = tilewright;

namespace {

constexpr int tokens = 32, inputs = 256, outputs = 128;

std::vector<float> random_values(std::size_t count) {
    static std::mt19937 generator;
    std::normal_distribution<float> normal;
    std::vector<float> values(count);
    for (float &value : values) value = normal(generator);
    return values;
}

double relative_error(const std::vector<float> &actual, const std::vector<float> &expected) {
    double error = 0, norm = 0;
    for (std::size_t i = 0; i < actual.size(); ++i) {
        error = std::hypot(error, actual[i] - expected[i]);
        norm = std::hypot(norm, expected[i]);
    }
    return error / norm;
}

}  // namespace

int main() {
    std::cout << tw::isa() << " on " << tw::num_threads() << " threads\n";
    const auto x_values = random_values(tokens * inputs);
    const auto w_values = random_values(outputs * inputs);
    const auto bias = random_values(outputs);
    const tw::Matrix x(x_values.data(), tokens, inputs), w(w_values.data(), outputs, inputs);

    // BLAS: start each row from the bias, and add the product to it.
    std::vector<float> expected;
    for (int row = 0; row < tokens; ++row)
        expected.insert(expected.end(), bias.begin(), bias.end());
    tw::gemm(x, w.transposed(), tw::Matrix(expected.data(), tokens, outputs), 1, 1);

    // Weights that are used again and again are worth packing, at the precision that they need.
    std::vector<float> y(tokens * outputs);
    const tw::Weights lossless(w.transposed()), quantised(w.transposed(), TILEWRIGHT_INT8);
    tw::matmul(x, lossless, {y.data(), tokens, outputs}, bias.data());
    std::cout << "lossless: error " << relative_error(y, expected) << "\n";
    tw::matmul(x, quantised, {y.data(), tokens, outputs}, bias.data());
    std::cout << "int8: error " << relative_error(y, expected) << "\n";

    // Values that you have quantised yourself are multiplied exactly.
    const std::uint8_t a[] = {255, 255, 1};
    const std::int8_t b[] = {-128, -128, 7};
    std::int32_t sum = 0;
    tw::matmul(tw::Matrix(a, 1, 3), tw::Matrix(b, 3, 1), {&sum, 1, 1});
    std::cout << "exact: " << sum << "\n";
}
