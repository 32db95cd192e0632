/* A plain dense block in NHWC, for float32, float64 or int8. It writes its raw output to stdout.
 * `densenet generate --format c` writes golden.h. */
#include <stdio.h>

#include "golden.h"

#if GOLDEN_BN || GOLDEN_NCHW || GOLDEN_FLOAT16 || GOLDEN_BFLOAT16
#error "This sample requires a plain NHWC block in float32, float64 or int8."
#endif

#ifdef GOLDEN_INT8
typedef int32_t sum_t;

static golden_t convert_sum(sum_t sum, int layer, int filter) {
    const int32_t *multipliers = golden_requant + 2 * GOLDEN_K * layer;
    const int32_t *shifts = multipliers + GOLDEN_K;
    int64_t rounding = (int64_t)1 << (shifts[filter] - 1);
    int64_t scaled = ((int64_t)sum * multipliers[filter] + rounding) >> shifts[filter];
    return (golden_t)(scaled < -128 ? -128 : scaled > 127 ? 127 : scaled);
}
#else
typedef golden_t sum_t;
#define convert_sum(sum, layer, filter) (sum)
#endif

static golden_t features[GOLDEN_H][GOLDEN_W][GOLDEN_C_OUT];

/* Return the sum of `filter` at pixel (y, x) over the ReLU of the first `channels` features.
 * `kernel` is [KH][KW][channels][K], and pixels outside the image count as zero. */
static sum_t compute_sum(const golden_t *kernel, int channels, int y, int x, int filter) {
    sum_t sum = 0;
    for (int i = 0; i < GOLDEN_KH; i++)
        for (int j = 0; j < GOLDEN_KW; j++) {
            int row = y + i - (GOLDEN_KH - 1) / 2;
            int column = x + j - (GOLDEN_KW - 1) / 2;
            if (row < 0 || row >= GOLDEN_H || column < 0 || column >= GOLDEN_W) continue;
            const golden_t *pixel = features[row][column];
            const golden_t *tap = kernel + (i * GOLDEN_KW + j) * channels * GOLDEN_K;
            for (int c = 0; c < channels; c++)
                if (pixel[c] > 0) sum += pixel[c] * tap[c * GOLDEN_K + filter];
        }
    return sum;
}

int main(void) {
    const golden_t *input = golden_input;
    for (int n = 0; n < GOLDEN_N; n++) {
        for (int y = 0; y < GOLDEN_H; y++)
            for (int x = 0; x < GOLDEN_W; x++)
                for (int c = 0; c < GOLDEN_C0; c++) features[y][x][c] = *input++;
        const golden_t *kernel = golden_kernels;
        for (int layer = 0; layer < GOLDEN_LAYERS; layer++) {
            int channels = GOLDEN_C0 + layer * GOLDEN_K;
            for (int y = 0; y < GOLDEN_H; y++)
                for (int x = 0; x < GOLDEN_W; x++)
                    for (int filter = 0; filter < GOLDEN_K; filter++) {
                        sum_t sum = compute_sum(kernel, channels, y, x, filter);
                        features[y][x][channels + filter] = convert_sum(sum, layer, filter);
                    }
            kernel += GOLDEN_KH * GOLDEN_KW * channels * GOLDEN_K;
        }
        if (fwrite(features, sizeof features, 1, stdout) != 1) return 1;
    }
    return fflush(stdout) != 0;
}
