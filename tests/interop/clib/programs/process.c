/* The library among threads, forks and memory limits. The argument names a scenario. */
#include <assert.h>
#include <dirent.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <tilewright.h>

enum { SIZE = 200, CALLERS = 6 };
static atomic_int stop;

static void multiply(int size, float value) {
    float *a = malloc(2 * sizeof(float) * SIZE * SIZE), *c = a + SIZE * SIZE;
    for (int i = 0; i < size * size; ++i) a[i] = value;
    cblas_sgemm(CblasRowMajor, CblasTrans, CblasTrans, size, size, size, 2, a, size, a, size, 0, c,
                size);
    for (int i = 0; i < size * size; ++i) assert(c[i] == 2 * value * value * (float)size);
    free(a);
}

static int threads_alive(void) {
    int count = 0;
    DIR *tasks = opendir("/proc/self/task");
    for (struct dirent *task; (task = readdir(tasks));) count += task->d_name[0] != '.';
    closedir(tasks);
    return count;
}

static void lazy(void) {
    multiply(8, 1);
    assert(threads_alive() == 1 && tilewright_get_num_threads() == 3);
    multiply(SIZE, 1);
    assert(threads_alive() == 3);
}

static void settings(void) {
    assert(tilewright_set_num_threads(-1) == TILEWRIGHT_BAD_OPTION);
    assert(tilewright_set_num_threads(1025) == TILEWRIGHT_BAD_OPTION);
    for (int turn = 0; turn < 12; ++turn) {
        const int count = turn % 4 + 1;
        assert(!tilewright_set_num_threads(count) && tilewright_get_num_threads() == count);
        multiply(SIZE, 1);
        if (turn % 3 == 0) usleep(20000); /* until the workers sleep */
        /* A thread that has been joined may be listed for a moment longer. */
        while (threads_alive() != count) usleep(1000);
    }
    assert(!tilewright_set_num_threads(0) && tilewright_get_num_threads() == 3);
}

static void *caller(void *number) {
    for (int turn = 0; turn < 60 || !stop; ++turn)
        multiply(turn % 2 ? SIZE : 9, (float)(long)number);
    return NULL;
}

static void small_stack(void) {
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 64 << 10);
    unsetenv("TILEWRIGHT_NUM_THREADS");
    stop = 1;
    assert(!pthread_create(&thread, &attributes, caller, NULL) && !pthread_join(thread, NULL));
}

static void among_callers(void (*meddle)(int turn)) {
    pthread_t callers[CALLERS];
    for (long i = 0; i < CALLERS; ++i) pthread_create(&callers[i], NULL, caller, (void *)(i + 1));
    for (int turn = 0; turn < 20; ++turn) meddle(turn);
    stop = 1;
    for (int i = 0; i < CALLERS; ++i) pthread_join(callers[i], NULL);
}

static void change_threads(int turn) {
    assert(!tilewright_set_num_threads(turn % 4 + 1));
    multiply(SIZE, 1);
}

static void multiply_in_child(int turn) {
    int status;
    if (!fork()) {
        alarm(20);
        multiply(SIZE, (float)turn);
        _exit(threads_alive() != 3);
    }
    assert(wait(&status) > 0 && status == 0);
}

static void starved(int through_blas) {
    enum { LARGE = 1024 };
    static float a[LARGE * LARGE], c[LARGE * LARGE];
    tilewright_weights *weights, *more;
    assert(!tilewright_set_num_threads(1));
    assert(!tilewright_pack_f32(LARGE, LARGE, a, LARGE, 101, TILEWRIGHT_BFLOAT16, &weights));
    const struct rlimit nothing = {0, 0};
    assert(!setrlimit(RLIMIT_CORE, &nothing) && !setrlimit(RLIMIT_AS, &nothing));
    if (through_blas)
        cblas_sgemm(CblasRowMajor, CblasTrans, CblasTrans, LARGE, LARGE, LARGE, 2, a, LARGE, a,
                    LARGE, 0, c, LARGE);
    assert(tilewright_pack_f32(LARGE, LARGE, a, LARGE, 101, 0, &more) == TILEWRIGHT_NO_MEMORY);
    assert(tilewright_matmul_packed_f32(LARGE, a, LARGE, weights, NULL, c, LARGE) ==
           TILEWRIGHT_NO_MEMORY);
}

int main(int count, char **arguments) {
    const char *scenario = arguments[count - 1];
    alarm(60);
    if (!strcmp(scenario, "lazy")) lazy();
    else if (!strcmp(scenario, "settings")) settings();
    else if (!strcmp(scenario, "small stack")) small_stack();
    else if (!strcmp(scenario, "callers")) among_callers(change_threads);
    else if (!strcmp(scenario, "forks")) among_callers(multiply_in_child);
    else if (!strcmp(scenario, "starved")) starved(0);
    else if (!strcmp(scenario, "starved blas")) starved(1);
    else return 2;
    return 0;
}
