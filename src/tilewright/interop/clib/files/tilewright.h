/* Tilewright's matrix products, for C99 and C++.
 *
 * Any thread may call any function at any time, also after fork. A result must not overlap an
 * operand. Leading dimensions (lda, ldb, ldc) count elements.
 */
#ifndef TILEWRIGHT_H
#define TILEWRIGHT_H

#include <stdint.h>

#define TILEWRIGHT_VERSION "@VERSION@"

/* Declarations of CBLAS clash unless they share their enum types, so those of the system's cblas.h
 * are used where there is one. Define TILEWRIGHT_NO_BLAS to declare BLAS in some other way. */
#if !defined(TILEWRIGHT_NO_BLAS) && defined(__has_include)
#if __has_include(<cblas.h>)
#include <cblas.h>
#endif
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* ---- BLAS: c = alpha * op(a) * op(b) + beta * c ----
 *
 * An illegal argument is reported to cblas_xerbla or xerbla_, and c is left alone. If the program
 * has no such function, the library prints a line and exits. Without memory, it prints and aborts.
 */
#ifndef TILEWRIGHT_NO_BLAS
#ifndef CBLAS_H
typedef enum CBLAS_LAYOUT { CblasRowMajor = 101, CblasColMajor = 102 } CBLAS_LAYOUT;
typedef enum CBLAS_TRANSPOSE {
    CblasNoTrans = 111,
    CblasTrans = 112,
    CblasConjTrans = 113
} CBLAS_TRANSPOSE;
#define CBLAS_ORDER CBLAS_LAYOUT

void cblas_sgemm(CBLAS_LAYOUT layout, CBLAS_TRANSPOSE trans_a, CBLAS_TRANSPOSE trans_b, int m,
                 int n, int k, float alpha, const float *a, int lda, const float *b, int ldb,
                 float beta, float *c, int ldc);
void cblas_dgemm(CBLAS_LAYOUT layout, CBLAS_TRANSPOSE trans_a, CBLAS_TRANSPOSE trans_b, int m,
                 int n, int k, double alpha, const double *a, int lda, const double *b, int ldb,
                 double beta, double *c, int ldc);
#endif

void sgemm_(const char *trans_a, const char *trans_b, const int *m, const int *n, const int *k,
            const float *alpha, const float *a, const int *lda, const float *b, const int *ldb,
            const float *beta, float *c, const int *ldc);
void dgemm_(const char *trans_a, const char *trans_b, const int *m, const int *n, const int *k,
            const double *alpha, const double *a, const int *lda, const double *b, const int *ldb,
            const double *beta, double *c, const int *ldc);
#endif

/* ---- Status codes. After any but TILEWRIGHT_OK, the result has not been written. ---- */

typedef enum tilewright_status {
    TILEWRIGHT_OK = 0,
    TILEWRIGHT_NULL_POINTER = 1,  /* only an empty matrix and a bias may be null */
    TILEWRIGHT_BAD_SIZE = 2,      /* a size is negative */
    TILEWRIGHT_BAD_STRIDE = 3,    /* a leading dimension is too small */
    TILEWRIGHT_BAD_OPTION = 4,    /* an order, a precision or a thread count is out of range */
    TILEWRIGHT_WRONG_WEIGHTS = 5, /* floats times packed int8, or the reverse */
    TILEWRIGHT_TOO_DEEP = 6,      /* k is so large that a sum could pass int32 */
    TILEWRIGHT_NO_MEMORY = 7
} tilewright_status;

/* A constant phrase that explains a status. */
const char *tilewright_status_string(tilewright_status status);

/* ---- Packed weights ----
 *
 * Here and below, a is m x k and c is m x n, both row-major. b is k x n in either order: the n x k
 * weights of a linear layer are a column-major b.
 */

typedef enum tilewright_order {
    TILEWRIGHT_ROW_MAJOR = 101,
    TILEWRIGHT_COL_MAJOR = 102
} tilewright_order;

/* What both operands are rounded to. Sums are kept in 32 bits. */
typedef enum tilewright_precision {
    TILEWRIGHT_LOSSLESS = 0,
    TILEWRIGHT_BFLOAT16 = 1,
    TILEWRIGHT_INT16 = 2,
    TILEWRIGHT_INT8 = 3
} tilewright_precision;

/* A snapshot of b, laid out for this processor. It never changes, so threads may share it. */
typedef struct tilewright_weights tilewright_weights;

/* Sets *weights to a new handle, or to null on failure. */
tilewright_status tilewright_pack_f32(int64_t k, int64_t n, const float *b, int64_t ldb,
                                      tilewright_order order, tilewright_precision precision,
                                      tilewright_weights **weights);

/* c = a * b + bias. The bias has n values, or is null. */
tilewright_status tilewright_matmul_packed_f32(int64_t m, const float *a, int64_t lda,
                                               const tilewright_weights *b, const float *bias,
                                               float *c, int64_t ldc);

/* Does nothing with null. */
void tilewright_free(tilewright_weights *weights);

/* ---- Exact 8-bit products: c = a * b ----
 *
 * Nothing saturates or wraps: k is at most 65,793 for an unsigned a, and 131,071 for a signed one.
 */

tilewright_status tilewright_matmul_u8s8(int64_t m, int64_t n, int64_t k, const uint8_t *a,
                                         int64_t lda, const int8_t *b, int64_t ldb,
                                         tilewright_order order, int32_t *c, int64_t ldc);
tilewright_status tilewright_matmul_s8s8(int64_t m, int64_t n, int64_t k, const int8_t *a,
                                         int64_t lda, const int8_t *b, int64_t ldb,
                                         tilewright_order order, int32_t *c, int64_t ldc);

/* One handle serves both of the functions that follow. */
tilewright_status tilewright_pack_s8(int64_t k, int64_t n, const int8_t *b, int64_t ldb,
                                     tilewright_order order, tilewright_weights **weights);
tilewright_status tilewright_matmul_packed_u8s8(int64_t m, const uint8_t *a, int64_t lda,
                                                const tilewright_weights *b, int32_t *c,
                                                int64_t ldc);
tilewright_status tilewright_matmul_packed_s8s8(int64_t m, const int8_t *a, int64_t lda,
                                                const tilewright_weights *b, int32_t *c,
                                                int64_t ldc);

/* ---- The library ---- */

/* Of the loaded library. TILEWRIGHT_VERSION is the header's. */
const char *tilewright_version(void);

/* The instruction set in use, such as "avx2": the best that the processor runs and the
 * environment's TILEWRIGHT_ISA allows. */
const char *tilewright_isa(void);

/* The most threads that work on a product, its caller included. The default is the environment's
 * TILEWRIGHT_NUM_THREADS, or else the physical cores that affinity and cgroup quotas allow. */
int tilewright_get_num_threads(void);

/* From 1 to 1024, or 0 for the default. It holds for the whole process. A new count ends the old
 * workers and frees their scratch memory. */
tilewright_status tilewright_set_num_threads(int count);

#ifdef __cplusplus
}
#endif

#endif
