/* guest IMAGE BASE THREADS FUNCTION WORD...
   Maps a file of operands at BASE, and calls generated code with a new pool and those words. */

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

long tilewright_pool_create(long threads);
typedef long Function(long, long, long, long, long, long, long);

int main(int count, char **arguments) {
    long words[9] = {0};
    for (int i = 2; i < count; i++) words[i - 2] = atol(arguments[i]);
    int image = open(arguments[1], O_RDWR);
    void *base = (void *)words[0];
    if (mmap(base, lseek(image, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, image, 0) != base)
        return 2;
    long pool = tilewright_pool_create(words[1]), *rest = words + 3;
    return ((Function *)words[2])(pool, rest[0], rest[1], rest[2], rest[3], rest[4], rest[5]);
}
