/* Closes the library while its workers are still spinning, and opens it again. */
#include <assert.h>
#include <dlfcn.h>
#include <unistd.h>

#include <tilewright.h>

enum { SIZE = 256 };
static float a[SIZE * SIZE] = {3}, c[SIZE * SIZE];

int main(int count, char **arguments) {
    for (int turn = 0; turn < 5; ++turn) {
        void *library = dlopen(arguments[count - 1], RTLD_NOW);
        __typeof__(cblas_sgemm) *sgemm;
        *(void **)&sgemm = dlsym(library, "cblas_sgemm");
        sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, SIZE, SIZE, SIZE, 1, a, SIZE, a, SIZE, 1,
              c, SIZE);
        assert(!dlclose(library));
        usleep(10000);
    }
    return c[0] != 45;
}
