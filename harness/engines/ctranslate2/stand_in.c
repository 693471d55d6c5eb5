/* Lets an x86-64 wheel of CTranslate2 run its tensor parallel on a CPU, and counts what each rank keeps.
 *
 * Load this with RTLD_GLOBAL before ctranslate2 is imported: the wheel's calls to the functions below then
 * arrive here. Each does what its CUDA counterpart does, and mends nothing. On GPUs they only pass the call on.
 * The C++ names are spelled out, so no header is needed, and a wheel with other signatures lacks the symbol.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

#define LOAD "_ZN11ctranslate26models5Model4loadERNS0_11ModelReaderENS_6DeviceEiNS_11ComputeTypeEbb"
#define LOAD_4_1 "_ZN11ctranslate26models5Model4loadERNS0_11ModelReaderENS_6DeviceEiNS_11ComputeTypeEb"
#define REGISTER \
  "_ZN11ctranslate26models5Model17register_variableENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEENS_11StorageViewE"
#define REGISTER_OLD_ABI "_ZN11ctranslate26models5Model17register_variableESsNS_11StorageViewE"
#define LOCAL_RANK "_ZN11ctranslate215ScopedMPISetter12getLocalRankEv"
#define REDUCE "_ZNK11ctranslate23ops9ReduceAllclERKNS_11StorageViewERS2_"
#define GATHER "_ZNK11ctranslate23ops9GatherAllclERKNS_11StorageViewERS2_"
#define BROADCAST "_ZN11ctranslate210primitivesILNS_6DeviceE0EE19add_batch_broadcastIfEEvPKT_S6_PS4_ll"

/* ctranslate2::StorageView */
typedef struct {
  int dtype, device, device_index;
  void *allocator, *data;
  int64_t allocated, size;
} View;

static struct {
  void *(*load)(void *, void *, int, int, int, bool, bool);
  void *(*load_4_1)(void *, void *, int, int, int, bool);
  void (*keep)(void *, const char **, View *);
  int (*local_rank)(void);
  void (*reduce)(void *, const View *, View *);
  void (*gather)(void *, const View *, View *);
  void (*broadcast)(const float *, const float *, float *, int64_t, int64_t);
} wheel;

static struct {
  int (*allreduce)(const void *, void *, int, void *, void *, void *);
  int (*allgather)(const void *, int, void *, void *, int, void *, void *);
  void *world, *float32, *sum;
} mpi;

static bool rehearsing;
static const char *missing;
static FILE *tally;
static char *tally_text;
static size_t tally_size;

static void *find(void *library, const char *name, const char *other_name) {
  void *found = library ? dlsym(library, name) : NULL;
  if (library && !found && other_name) found = dlsym(library, other_name);
  if (!found && !missing) missing = name;
  return found;
}

/* Takes the path of the wheel's libctranslate2. Returns the first symbol that is missing, or NULL. */
const char *stand_in_attach(const char *path, bool rehearse) {
  void *library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
  wheel.load = find(library, LOAD, LOAD_4_1);
  wheel.load_4_1 = (void *)wheel.load;
  wheel.keep = find(library, REGISTER, REGISTER_OLD_ABI);
  wheel.local_rank = find(library, LOCAL_RANK, NULL);
  wheel.reduce = find(library, REDUCE, NULL);
  wheel.gather = find(library, GATHER, NULL);
  wheel.broadcast = find(library, BROADCAST, NULL);
  tally = open_memstream(&tally_text, &tally_size);
  rehearsing = rehearse;
  if (rehearse) {
    void *open_mpi = dlopen("libmpi.so.40", RTLD_LAZY | RTLD_GLOBAL);
    mpi.allreduce = find(open_mpi, "MPI_Allreduce", NULL);
    mpi.allgather = find(open_mpi, "MPI_Allgather", NULL);
    mpi.world = find(open_mpi, "ompi_mpi_comm_world", NULL);
    mpi.float32 = find(open_mpi, "ompi_mpi_float", NULL);
    mpi.sum = find(open_mpi, "ompi_mpi_op_sum", NULL);
  }
  return missing;
}

/* A line for each tensor that this rank kept: its name, and its number of elements. */
const char *stand_in_tally(void) {
  fflush(tally);
  return tally_text;
}

/* Loading. The wheel refuses tensor_parallel=True on a CPU before it gets here, so it is switched on here. */

void *load(void *model, void *reader, int device, int index, int type, bool flash, bool parallel) __asm__(LOAD);
void *load(void *model, void *reader, int device, int index, int type, bool flash, bool parallel) {
  return wheel.load(model, reader, device, index, type, flash, parallel || rehearsing);
}

void *load_4_1(void *model, void *reader, int device, int index, int type, bool parallel) __asm__(LOAD_4_1);
void *load_4_1(void *model, void *reader, int device, int index, int type, bool parallel) {
  return wheel.load_4_1(model, reader, device, index, type, parallel || rehearsing);
}

/* In either ABI, a std::string starts with the address of its characters. */
void keep(void *model, const char **name, View *tensor) __asm__(REGISTER);
void keep(void *model, const char **name, View *tensor) {
  fprintf(tally, "%s %lld\n", *name, (long long)tensor->size);
  wheel.keep(model, name, tensor);
}

void keep_old_abi(void *model, const char **name, View *tensor) __asm__(REGISTER_OLD_ABI);
void keep_old_abi(void *model, const char **name, View *tensor) { keep(model, name, tensor); }

/* The wheel takes the local rank for its device's index, and there is only one CPU device. */
int local_rank(void) __asm__(LOCAL_RANK);
int local_rank(void) { return rehearsing ? 0 : wheel.local_rank(); }

/* The collectives: MPI in place of NCCL. On a CPU, activations are always float32. */

void reduce(void *op, const View *input, View *output) __asm__(REDUCE);
void reduce(void *op, const View *input, View *output) {
  if (!rehearsing) return wheel.reduce(op, input, output);
  mpi.allreduce(input->data, output->data, input->size, mpi.float32, mpi.sum, mpi.world);
}

void gather(void *op, const View *input, View *output) __asm__(GATHER);
void gather(void *op, const View *input, View *output) {
  if (!rehearsing) return wheel.gather(op, input, output);
  mpi.allgather(input->data, input->size, mpi.float32, output->data, input->size, mpi.float32, mpi.world);
}

/* CUDA adds a[i % a_size] to every element of b. The CPU leaves a last, partial stretch untouched, and so
 * would show another fault than a GPU does where a rank's bias has the wrong size. */
void broadcast(const float *a, const float *b, float *c, int64_t a_size, int64_t b_size) __asm__(BROADCAST);
void broadcast(const float *a, const float *b, float *c, int64_t a_size, int64_t b_size) {
  if (!rehearsing) return wheel.broadcast(a, b, c, a_size, b_size);
  for (int64_t start = 0; start < b_size; start += a_size)
    for (int64_t i = 0; i < a_size && start + i < b_size; i++) c[start + i] = a[i] + b[start + i];
}
