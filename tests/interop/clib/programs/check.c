/* Runs every kernel on small integers, and prints the instruction set and the thread count. */
#include <assert.h>
#include <stdio.h>
#include <string.h>

#include <tilewright.h>

enum { M = 29, N = 71, K = 150 };
static float a[M * K], b[K * N], c[M * N];
static double wide_a[M * K], wide_b[K * N], wide_c[M * N];
static int8_t small_a[M * K], small_b[K * N];
static int32_t sums[M * N], expected[M * N];

static void compare_floats(float tolerance) {
    for (int i = 0; i < M * N; ++i) {
        const float error = c[i] - (float)expected[i];
        assert(-tolerance <= error && error <= tolerance);
        c[i] = 1e9f;
    }
}

static void compare_sums(tilewright_status status) {
    assert(status == TILEWRIGHT_OK && !memcmp(sums, expected, sizeof sums));
    memset(sums, 1, sizeof sums);
}

int main(void) {
    for (int i = 0; i < M * K; ++i) wide_a[i] = a[i] = small_a[i] = (int8_t)(i * i % 11);
    for (int i = 0; i < K * N; ++i) wide_b[i] = b[i] = small_b[i] = (int8_t)(i * i % 13 - 6);
    for (int i = 0; i < M * N; ++i)
        for (int k = 0; k < K; ++k) expected[i] += small_a[i / N * K + k] * small_b[k * N + i % N];

    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, M, N, K, 1, a, K, b, N, 0, c, N);
    compare_floats(0);
    cblas_dgemm(CblasColMajor, CblasNoTrans, CblasNoTrans, N, M, K, 1, wide_b, N, wide_a, K, 0,
                wide_c, N);
    for (int i = 0; i < M * N; ++i) assert(wide_c[i] == expected[i]);

    tilewright_weights *weights;
    const float tolerances[] = {0, 0, 1, 50};
    for (unsigned precision = TILEWRIGHT_LOSSLESS; precision <= TILEWRIGHT_INT8; ++precision) {
        assert(!tilewright_pack_f32(K, N, b, N, TILEWRIGHT_ROW_MAJOR, precision, &weights));
        assert(!tilewright_matmul_packed_f32(M, a, K, weights, NULL, c, N));
        compare_floats(tolerances[precision]);
        tilewright_free(weights);
    }

    const uint8_t *bytes = (const uint8_t *)small_a;
    const tilewright_order order = TILEWRIGHT_ROW_MAJOR;
    compare_sums(tilewright_matmul_s8s8(M, N, K, small_a, K, small_b, N, order, sums, N));
    compare_sums(tilewright_matmul_u8s8(M, N, K, bytes, K, small_b, N, order, sums, N));
    assert(!tilewright_pack_s8(K, N, small_b, N, order, &weights));
    compare_sums(tilewright_matmul_packed_s8s8(M, small_a, K, weights, sums, N));
    compare_sums(tilewright_matmul_packed_u8s8(M, bytes, K, weights, sums, N));
    tilewright_free(weights);

    printf("%s %d\n", tilewright_isa(), tilewright_get_num_threads());
    return 0;
}
