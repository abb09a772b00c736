// quire.h is strict C99, and a C program links to libquire.so with nothing else.

#include <stdio.h>

#include "quire.h"

int main(void) {
  // Two parts with equal LSEs weigh the same.
  float first = 1.0F;
  float second = 3.0F;
  float parts[2][8];
  float merged[8] = {0};
  float lse = 0.5F;
  for (int i = 0; i < 8; ++i) {
    parts[0][i] = first;
    parts[1][i] = second;
  }
  const quire_merge_args args = {.struct_size = sizeof(args),
                                 .dtype = QUIRE_FLOAT32,
                                 .num_tokens = 1,
                                 .heads = 1,
                                 .dim = 8,
                                 .first_output = {parts[0], 8, 8, 0},
                                 .first_lse = {&lse, 1, 1, 0},
                                 .second_output = {parts[1], 8, 8, 0},
                                 .second_lse = {&lse, 1, 1, 0},
                                 .output = {merged, 8, 8, 0}};
  quire_error error;
  quire_backend* backend = NULL;
  if (quire_backend_create("cpu", NULL, &backend, &error) != QUIRE_OK ||
      quire_merge(backend, &args, NULL, &error) != QUIRE_OK) {
    fprintf(stderr, "%s\n", error.message);
    return 1;
  }
  quire_backend_destroy(backend);
  printf("Quire %s merged %g and %g into %g\n", quire_version(), first, second, merged[7]);
  return merged[7] > 1.999F && merged[7] < 2.001F ? 0 : 1;
}
