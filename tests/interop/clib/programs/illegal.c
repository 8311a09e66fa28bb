/* Makes each mistake that GEMM can see. -DHANDLER and -DC_HANDLER define the two handlers. */
#include <stdio.h>

#include <tilewright.h>

#ifdef HANDLER
void xerbla_(const char *routine, const int *position, size_t length) {
    printf("xerbla_ '%.*s' %d\n", (int)length, routine, *position);
}
#endif

#ifdef C_HANDLER
void cblas_xerbla(int position, const char *routine, const char *format, ...) {
    printf("cblas_xerbla %s %d%s\n", routine, position, format);
}
#endif

int main(void) {
    /* Which arguments to spoil, by position: one at a time, then both sizes and both strides. */
    const int mistakes[][2] = {{1, 0}, {2, 0},  {3, 0},  {4, 0}, {5, 0}, {6, 0},
                               {9, 0}, {11, 0}, {14, 0}, {4, 5}, {9, 11}};
    for (int order = CblasColMajor; order >= CblasRowMajor; --order) {
        for (size_t i = 0; i < sizeof mistakes / sizeof *mistakes; ++i) {
            int x[15] = {0, order, CblasNoTrans, CblasTrans, 1, 1, 1, 0, 0, 1, 0, 1, 0, 0, 1};
            x[mistakes[i][0]] = x[mistakes[i][1]] = -1;
            cblas_dgemm((CBLAS_LAYOUT)x[1], (CBLAS_TRANSPOSE)x[2], (CBLAS_TRANSPOSE)x[3], x[4],
                        x[5], x[6], 1, NULL, x[9], NULL, x[11], 0, NULL, x[14]);
        }
    }
    const int one = 1;
    const float zero = 0;
    sgemm_("n", "x", &one, &one, &one, &zero, NULL, &one, NULL, &one, &zero, NULL, &one);
    return 0;
}
