/* Dot and tile instructions in plain C, from their definitions in Intel's and Arm's manuals.
   Where a processor would fault, these count a fault and do nothing. */

#include <math.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

atomic_int emulated_faults, emulated_configured_threads, emulated_tile_products;

#define FAULT_UNLESS(condition) if (!(condition)) { emulated_faults++; return; }

void emulated_vpdpbusd(uint32_t *restrict sums, const uint8_t *a, const int8_t *b, long lanes) {
    for (long i = 0; i < 4 * lanes; i += 4)
        sums[i / 4] += a[i] * b[i] + a[i + 1] * b[i + 1] + a[i + 2] * b[i + 2] + a[i + 3] * b[i + 3];
}

void emulated_sdot(uint32_t *restrict sums, const int8_t *a, const int8_t *b, long lanes) {
    for (long i = 0; i < 4 * lanes; i++) sums[i / 4] += a[i] * b[i];
}

void emulated_vpdpwssd(uint32_t *restrict sums, const int16_t *a, const int16_t *b, long lanes) {
    for (long i = 0; i < lanes; i++)
        sums[i] += (uint32_t)(a[2 * i] * b[2 * i]) + (uint32_t)(a[2 * i + 1] * b[2 * i + 1]);
}

static float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }

static float widened(uint16_t bits) {
    union { uint32_t bits; float value; } wide = {(uint32_t)bits << 16};
    return flushed(wide.value);
}

/* The product is exact in a double, so this rounds as a fused operation does. */
static float add_product(float sum, uint16_t a, uint16_t b) {
    return flushed((double)widened(a) * widened(b) + flushed(sum));
}

void emulated_dpbf16ps(float *restrict sums, const uint16_t *a, const uint16_t *b, long lanes) {
    for (long i = 0; i < lanes; i++)
        sums[i] = add_product(add_product(sums[i], a[2 * i + 1], b[2 * i + 1]), a[2 * i], b[2 * i]);
}

typedef union {
    int8_t s8[64];
    uint8_t u8[64];
    uint16_t bf16[32];
    uint32_t u32[16];
    float f32[16];
} Row;

static _Thread_local struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t bytes[16];
    uint8_t rows[16];
} config;
static _Thread_local Row tiles[8][16];

static int is_usable(uint8_t t) {
    return config.palette == 1 && t < 8 && config.rows[t] && config.bytes[t] % 4 == 0;
}

void emulated_tilerelease(void) {
    emulated_configured_threads -= config.palette != 0;
    memset(&config, 0, sizeof config);
}

void emulated_ldtilecfg(const uint8_t *memory) {
    static const uint8_t header[16] = {1};
    emulated_tilerelease();
    memcpy(&config, memory, sizeof config);
    memset(tiles, 0, sizeof tiles);
    emulated_configured_threads += config.palette != 0;
    FAULT_UNLESS(memcmp(memory, header, sizeof header) == 0);
    for (int t = 0; t < 16; t++) {
        FAULT_UNLESS(config.rows[t] <= (t < 8 ? 16 : 0) && config.bytes[t] <= 64);
        FAULT_UNLESS(!config.rows[t] == !config.bytes[t]);
    }
}

void emulated_tilezero(uint8_t t) {
    FAULT_UNLESS(is_usable(t));
    memset(tiles[t], 0, sizeof tiles[t]);
}

void emulated_tileloadd64(uint8_t t, const char *start, long stride) {
    FAULT_UNLESS(is_usable(t));
    emulated_tilezero(t);
    for (int r = 0; r < config.rows[t]; r++) memcpy(&tiles[t][r], start + r * stride, config.bytes[t]);
}

void emulated_tileloaddt164(uint8_t t, const char *start, long stride) {
    emulated_tileloadd64(t, start, stride);
}

void emulated_tilestored64(uint8_t t, char *start, long stride) {
    FAULT_UNLESS(is_usable(t));
    for (int r = 0; r < config.rows[t]; r++) memcpy(start + r * stride, &tiles[t][r], config.bytes[t]);
}

static int can_multiply(uint8_t c, uint8_t a, uint8_t b) {
    emulated_tile_products++;
    return is_usable(c) && is_usable(a) && is_usable(b) && c != a && c != b && a != b
        && config.rows[c] == config.rows[a] && config.bytes[c] == config.bytes[b]
        && config.bytes[a] / 4 == config.rows[b];
}

void emulated_tdpbsud(uint8_t c, uint8_t a, uint8_t b) {
    FAULT_UNLESS(can_multiply(c, a, b));
    for (int m = 0; m < config.rows[c]; m++)
        for (int k = 0; k < config.rows[b]; k++)
            for (int n = 0; n < config.bytes[c] / 4; n++)
                for (int i = 0; i < 4; i++)
                    tiles[c][m].u32[n] += tiles[a][m].s8[4 * k + i] * tiles[b][k].u8[4 * n + i];
}

/* Even and odd products have sums of their own, which meet at the end. */
void emulated_tdpbf16ps(uint8_t c, uint8_t a, uint8_t b) {
    FAULT_UNLESS(can_multiply(c, a, b));
    for (int m = 0; m < config.rows[c]; m++) {
        float parts[32] = {0}, *sums = tiles[c][m].f32;
        for (int k = 0; k < config.rows[b]; k++)
            for (int i = 0; i < 32; i++)
                parts[i] = add_product(parts[i], tiles[a][m].bf16[2 * k + i % 2], tiles[b][k].bf16[i]);
        for (int n = 0; n < config.bytes[c] / 4; n++)
            sums[n] = flushed(flushed(sums[n]) + flushed(parts[2 * n] + parts[2 * n + 1]));
    }
}
