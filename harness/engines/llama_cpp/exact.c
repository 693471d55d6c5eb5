/* Makes ggml compute in float32 on a file's own weights, through the scheduler's callback.
 * Against any other type of weight ggml rounds the activations, and its GELU is a float16 table, which alone moves
 * logits by 1e-3. Both are computed here instead. binding.c includes this file. */
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "ggml.h"

struct exact {
    int threads, by_erf;
    int steps, has_gelu;
    enum ggml_op op; /* of the product that ggml has been told to pass over */
    float *gelu;
};

/* A tile of the weights is dequantized into the CPU's cache, and each position passes through it. */
enum { TILE_ROWS = 48, TILE_WIDTH = 1024, STRIDE = TILE_WIDTH + 16 };

struct position {
    const float *input;
    float *output;
};

/* One matrix of the weights, and the positions that it takes. */
struct group {
    const char *matrix;
    struct position *positions;
    int64_t count;
};

struct product {
    const struct ggml_tensor *weights;
    struct group *groups;
    int64_t tiles, tiles_a_group;
    atomic_llong next;
};

/* Defines a function that adds the products of a group's positions with a tile. It takes 4 rows and AT_ONCE positions
 * at a time, in vectors of LANES values: as many sums as the CPU has registers for. */
#define DEFINE_MULTIPLY(name, attributes, LANES, AT_ONCE)                                                             \
    static inline __attribute__((always_inline)) void name##_rows(                                                    \
        const float *tile, int64_t row, int rows, int64_t start, int width, const struct position *at, int count) {   \
        typedef float lanes __attribute__((vector_size(4 * LANES), aligned(4)));                                      \
        typedef float four __attribute__((vector_size(16)));                                                          \
        lanes sums[AT_ONCE][4] = {0};                                                                                 \
        int k = 0;                                                                                                    \
        for (; k + LANES <= width; k += LANES)                                                                        \
            for (int r = 0; r < 4; r++)                                                                               \
                for (int p = 0; p < count; p++)                                                                       \
                    sums[p][r] += *(const lanes *)(tile + r * STRIDE + k) * *(const lanes *)(at[p].input + start + k); \
        union { lanes whole; four parts[LANES / 4]; } each[AT_ONCE][4];                                               \
        for (int p = 0; p < count; p++)                                                                               \
            for (int r = 0; r < 4; r++) each[p][r].whole = sums[p][r];                                                \
        for (int p = 0; p < count; p++)                                                                               \
            for (int r = 0; r < 4 && r < rows; r++) {                                                                 \
                four s = each[p][r].parts[0];                                                                         \
                for (int i = 1; i < LANES / 4; i++) s += each[p][r].parts[i];                                         \
                float sum = (s[0] + s[1]) + (s[2] + s[3]);                                                            \
                for (int i = k; i < width; i++) sum += tile[r * STRIDE + i] * at[p].input[start + i];                 \
                at[p].output[row + r] = start ? at[p].output[row + r] + sum : sum;                                    \
            }                                                                                                         \
    }                                                                                                                 \
    attributes static void name(const float *tile, int64_t row, int rows, int64_t start, int width,                   \
                                const struct group *group) {                                                          \
        int64_t p = 0;                                                                                                \
        for (; p + AT_ONCE <= group->count; p += AT_ONCE)                                                             \
            for (int r = 0; r < rows; r += 4)                                                                         \
                name##_rows(tile + r * STRIDE, row + r, rows - r, start, width, group->positions + p, AT_ONCE);       \
        for (; p < group->count; p++)                                                                                 \
            for (int r = 0; r < rows; r += 4)                                                                         \
                name##_rows(tile + r * STRIDE, row + r, rows - r, start, width, group->positions + p, 1);             \
    }

#if defined(__x86_64__) && defined(__GLIBC__)
DEFINE_MULTIPLY(multiply_by_8, __attribute__((target_clones("fma", "default"))), 8, 3)
DEFINE_MULTIPLY(multiply_by_16, __attribute__((target("avx512f"))), 16, 4)
#define multiply_tile (__builtin_cpu_supports("avx512f") ? multiply_by_16 : multiply_by_8)
#else
DEFINE_MULTIPLY(multiply_tile, , 8, 3)
#endif

static void *multiply_tiles(void *data) {
    struct product *product = data;
    const struct ggml_tensor *weights = product->weights;
    ggml_to_float_t to_float = ggml_get_type_traits(weights->type)->to_float;
    _Alignas(64) float tile[TILE_ROWS * STRIDE] = {0};
    for (int64_t number; (number = product->next++) < product->tiles;) {
        const struct group *group = product->groups + number / product->tiles_a_group;
        int64_t row = number % product->tiles_a_group * TILE_ROWS;
        int rows = fmin(TILE_ROWS, weights->ne[1] - row);
        for (int64_t start = 0; group->count && start < weights->ne[0]; start += TILE_WIDTH) {
            int width = fmin(TILE_WIDTH, weights->ne[0] - start);
            const char *first = group->matrix + row * weights->nb[1] + ggml_row_size(weights->type, start);
            for (int r = 0; r < rows; r++) to_float(first + r * weights->nb[1], tile + r * STRIDE, width);
            multiply_tile(tile, row, rows, start, width, group);
        }
    }
    return NULL;
}

static char *row_at(const struct ggml_tensor *tensor, int64_t second, int64_t third, int64_t fourth) {
    return (char *)tensor->data + second * tensor->nb[1] + third * tensor->nb[2] + fourth * tensor->nb[3];
}

/* Which of the weights' matrices gives this row of the output: the routed expert, or the one that is broadcast. */
static int64_t matrix_for(const struct ggml_tensor *node, int64_t second, int64_t third, int64_t fourth) {
    const struct ggml_tensor *weights = node->src[0];
    if (node->op == GGML_OP_MUL_MAT_ID) return ((const int32_t *)row_at(node->src[2], third, 0, 0))[second];
    return third / (node->ne[2] / weights->ne[2]) + fourth / (node->ne[3] / weights->ne[3]) * weights->ne[2];
}

static void multiply(const struct ggml_tensor *node, int threads) {
    const struct ggml_tensor *weights = node->src[0], *inputs = node->src[1];
    int64_t matrices = weights->ne[2] * weights->ne[3], rows = ggml_nrows(node), taken = 0;
    struct group *groups = calloc(matrices, sizeof *groups);
    struct position *positions = malloc((rows + 1) * sizeof *positions);
    for (int64_t matrix = 0; matrix < matrices; matrix++) {
        groups[matrix].matrix = row_at(weights, 0, matrix % weights->ne[2], matrix / weights->ne[2]);
        groups[matrix].positions = positions + taken;
        for (int64_t l = 0; l < node->ne[3]; l++)
            for (int64_t k = 0; k < node->ne[2]; k++)
                for (int64_t j = 0; j < node->ne[1]; j++) {
                    if (matrix_for(node, j, k, l) != matrix) continue;
                    positions[taken].input = (const float *)row_at(inputs, j % inputs->ne[1], k, l);
                    positions[taken++].output = (float *)row_at(node, j, k, l);
                    groups[matrix].count++;
                }
    }
    int64_t tiles = (weights->ne[1] + TILE_ROWS - 1) / TILE_ROWS;
    struct product product = {weights, groups, tiles * matrices, tiles, 0};
    pthread_t others[threads];
    int started = 0, wanted = fmin(threads - 1, ggml_nelements(weights) >> 18); /* a thread costs a small product */
    while (started < wanted && !pthread_create(others + started, NULL, multiply_tiles, &product)) started++;
    multiply_tiles(&product);
    while (started) pthread_join(others[--started], NULL);
    free(positions);
    free(groups);
}

static int rounds_its_input(const struct ggml_tensor *node) {
    if (node->op != GGML_OP_MUL_MAT && node->op != GGML_OP_MUL_MAT_ID) return 0;
    return node->src[0]->type != GGML_TYPE_F32 && node->src[1]->type == GGML_TYPE_F32;
}

static int is_quick_gelu(const struct ggml_tensor *node) {
    return node->op == GGML_OP_UNARY && ggml_get_unary_op(node) == GGML_UNARY_OP_GELU_QUICK;
}

static int is_gelu(const struct ggml_tensor *node) {
    if (node->type != GGML_TYPE_F32) return 0;
#ifdef HAS_GLU
    if (node->op == GGML_OP_GLU) return ggml_get_glu_op(node) == GGML_GLU_OP_GEGLU && node->src[1];
#endif
    return is_quick_gelu(node) || (node->op == GGML_OP_UNARY && ggml_get_unary_op(node) == GGML_UNARY_OP_GELU);
}

static float *row_of(const struct ggml_tensor *tensor, int64_t row) {
    return (float *)row_at(tensor, row % tensor->ne[1], row / tensor->ne[1], 0);
}

/* By tanh, as the table is, but by erf for the architectures that have that where ggml has only the table. */
static void keep_gelu(const struct ggml_tensor *node, struct exact *state) {
    int64_t width = node->ne[0], rows = ggml_nrows(node);
    state->has_gelu = 1;
    state->gelu = realloc(state->gelu, sizeof(float) * (width * rows + 1));
    for (int64_t row = 0; row < rows; row++) {
        const float *input = row_of(node->src[0], row), *gate = node->src[1] ? row_of(node->src[1], row) : NULL;
        for (int64_t i = 0; i < width; i++) {
            double x = input[i];
            double share = state->by_erf ? (1 + erf(x * M_SQRT1_2)) / 2
                                         : 1 / (1 + exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)));
            if (is_quick_gelu(node)) share = 1 / (1 + exp(-1.702 * x));
            state->gelu[row * width + i] = x * share * (gate ? gate[i] : 1);
        }
    }
}

/* It is asked before each node whether it wants to see the result, and if so called again with it. */
static bool compute_exactly(struct ggml_tensor *node, bool before, void *data) {
    struct exact *state = data;
    if (before && rounds_its_input(node)) {
        state->op = node->op;
        node->op = GGML_OP_NONE;
    } else if (!before && state->op != GGML_OP_NONE) {
        node->op = state->op;
        state->op = GGML_OP_NONE;
        multiply(node, state->threads);
    } else if (before && is_gelu(node)) {
        keep_gelu(node, state);
    } else if (is_gelu(node)) {
        for (int64_t row = 0; row < ggml_nrows(node); row++)
            memcpy(row_of(node, row), state->gelu + row * node->ne[0], sizeof(float) * node->ne[0]);
    } else if (before) {
        /* Asking to see every node makes each question come just before its node, which may overwrite its input. */
        return state->has_gelu || !state->steps;
    }
    return true;
}
